package shim

import (
	"context"
	"sync"
	"syscall"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/containerd/api/types/task"
)

// pendingCreates tracks the Create calls that have not returned yet.
type pendingCreates struct {
	// calls maps a container ID to a channel that is closed when the container's Create call returns.
	calls sync.Map
}

// begin registers a Create call. The caller must call done when Create returns.
func (p *pendingCreates) begin(id string) (done func()) {
	returned := make(chan struct{})
	p.calls.Store(id, returned)
	return func() {
		p.calls.CompareAndDelete(id, returned)
		close(returned)
	}
}

// wait blocks until the container's pending Create call, if there is one, has returned.
func (p *pendingCreates) wait(id string) {
	value, _ := p.calls.Load(id)
	if returned, ok := value.(chan struct{}); ok {
		<-returned
	}
}

// killUnstarted waits for a pending Create call, and then kills the container if it was created
// but never started.
//
// When containerd gives up on a Create call, it calls Delete only once. Without this step, the
// upstream service either would not find the container yet, or would wait for the container's
// output to end until Delete times out. In both cases it would keep the container, and so the
// shim would never shut down.
func (s *service) killUnstarted(ctx context.Context, id string) (killed bool) {
	s.pendingCreates.wait(id)
	state, err := s.TTRPCTaskService.State(ctx, &taskapi.StateRequest{ID: id})
	if err != nil {
		return false
	}
	if state.GetStatus() != task.Status_CREATED {
		return false
	}
	err = s.killNow(ctx, id, syscall.SIGKILL)
	return err == nil
}
