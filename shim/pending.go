package shim

import (
	"context"
	"sync"
	"syscall"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/containerd/api/types/task"
)

// pendingCreates are the calls of Create that have not returned.
type pendingCreates struct {
	// running maps a container's ID to a channel that is closed at its call's end.
	running sync.Map
}

func (c *pendingCreates) begin(id string) (end func()) {
	ended := make(chan struct{})
	c.running.Store(id, ended)
	return func() {
		c.running.CompareAndDelete(id, ended)
		close(ended)
	}
}

func (c *pendingCreates) await(id string) {
	value, _ := c.running.Load(id)
	if ended, found := value.(chan struct{}); found {
		<-ended
	}
}

// killUnstarted readies a container for the one Delete that follows a Create which containerd gave
// up on. The stock service would not find it yet, or wait for its output to end until that call
// has timed out. Either way it would keep the container, and so never shut down.
func (s *service) killUnstarted(ctx context.Context, id string) (killed bool) {
	s.pendingCreates.await(id)
	state, err := s.TTRPCTaskService.State(ctx, &taskapi.StateRequest{ID: id})
	return err == nil && state.GetStatus() == task.Status_CREATED && s.killNow(ctx, id, syscall.SIGKILL) == nil
}
