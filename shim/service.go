package shim

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"syscall"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/containerd/api/types/task"
	"github.com/containerd/containerd/v2/pkg/shutdown"
	"github.com/containerd/errdefs/pkg/errgrpc"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/gpuguard/gpuguard/hooks/checkpoint"
	"github.com/gpuguard/gpuguard/internal/cgroup"
	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/eviction"
	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/nvidia"
)

// service is the shim's task service. It overrides some methods of the upstream service,
// which it embeds. The upstream service handles all other methods directly.
type service struct {
	taskapi.TTRPCTaskService

	config         *config.Source
	supervisor     *checkpoint.Supervisor
	control        *controlServer
	record         func(journal.Entry)
	pendingCreates pendingCreates

	// mu guards podFence, containers, and the releasedOnce field of each container. It is never
	// held across a call to the upstream service, or together with a fence's lock. release holds
	// mu while it waits for the supervisor's lock, so code that holds the supervisor's lock must
	// not take mu.
	mu sync.Mutex
	// podFence is shared by the containers of the shim's pod. A shim serves only one pod.
	podFence   *nvidia.Fence
	containers map[string]*container
}

// container is the state that Create stores for later calls.
type container struct {
	bundle string
	fence  *nvidia.Container
	// pid is 0 for a container that Start will restore from a CRIU checkpoint.
	pid int
	// releasedOnce is set by the first of the two calls of [service.release].
	releasedOnce bool
}

// newService returns a service without its upstream service, which the caller must set.
func newService(ctx context.Context, shutdownService shutdown.Service) *service {
	journalQueue := journal.NodeQueue()
	s := &service{
		config:     config.NodeSource(),
		record:     func(entry journal.Entry) { journalQueue.Add(ctx, entry) },
		containers: map[string]*container{},
	}
	s.supervisor = checkpoint.NewSupervisor(ctx, checkpoint.Env{
		Config:     func() config.Checkpoint { return s.config.Current(ctx).Checkpoint },
		NodeConfig: func() eviction.NodeConfig { return eviction.LoadNodeConfig(paths.NodeConfig) },
		Observe:    eviction.Observe,
		Notices:    paths.Notices,
		Record:     s.record,
		Kill:       s.killNow,
		Resume:     s.resume,
		Agent:      agentClient{},
	})
	s.control = &controlServer{
		ctx:            ctx,
		supervisor:     s.supervisor,
		journal:        journalQueue,
		refreshDevices: s.refreshDevices,
	}

	shutdownService.RegisterCallback(func(ctx context.Context) error {
		s.control.close()
		s.supervisor.Wait()
		return journalQueue.Flush(ctx)
	})
	return s
}

// container returns the container with the given ID, or nil.
func (s *service) container(id string) *container {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.containers[id]
}

// refreshDevices updates the fence of each container that could open devices that are new on the host.
func (s *service) refreshDevices(ctx context.Context) error {
	fences := map[*nvidia.Fence]bool{}
	s.mu.Lock()
	for _, c := range s.containers {
		if c.fence.ReachesNewDevices() {
			fences[c.fence.Fence()] = true
		}
	}
	s.mu.Unlock()

	var errs []error
	for fence := range fences {
		if err := fence.RefreshDevices(ctx); err != nil {
			errs = append(errs, err)
		}
	}
	return errors.Join(errs...)
}

// Start applies the fence before any of the container's own code runs. If that
// fails, containerd deletes the task, as it does after any failed start.
func (s *service) Start(ctx context.Context, r *taskapi.StartRequest) (*taskapi.StartResponse, error) {
	c := s.container(r.GetID())
	if c == nil || r.GetExecID() != "" {
		return s.TTRPCTaskService.Start(ctx, r)
	}

	// Read the cgroup before the start: a running privileged process can move to another cgroup.
	group := cgroupOf(c.pid)
	var (
		started     *taskapi.StartResponse
		upstreamErr error
	)
	err := c.fence.Start(group, c.pid, func() error {
		started, upstreamErr = s.TTRPCTaskService.Start(ctx, r)
		return upstreamErr
	})
	if err != nil {
		if errors.Is(err, upstreamErr) {
			return nil, err
		}
		return nil, errgrpc.ToGRPC(fmt.Errorf("gpuguard: %w", err))
	}

	pid := int(started.GetPid())
	if group == nil {
		// A restored container had no process before the start.
		group = cgroupOf(pid)
	}
	s.supervisor.Started(r.GetID(), pid, group)
	return started, nil
}

// cgroupOf returns the cgroup of a process, or nil if the cgroup cannot be read.
func cgroupOf(pid int) *cgroup.Group {
	group, err := cgroup.Of(pid)
	if err != nil {
		return nil
	}
	return &group
}

// Exec sets the new process's NVIDIA_VISIBLE_DEVICES to the container's granted GPUs.
func (s *service) Exec(ctx context.Context, r *taskapi.ExecProcessRequest) (*emptypb.Empty, error) {
	c := s.container(r.GetID())
	if c != nil && r.GetSpec() != nil {
		edited, _, err := editJSON(r.GetSpec().GetValue(), c.fence.EditExec)
		if err != nil {
			return nil, errgrpc.ToGRPC(fmt.Errorf("gpuguard: edit the process spec of the exec: %w", err))
		}
		r.Spec.Value = edited
	}
	return s.TTRPCTaskService.Exec(ctx, r)
}

// Update also copies a privileged container's new limits to its leaf cgroup, where its processes read them.
func (s *service) Update(ctx context.Context, r *taskapi.UpdateTaskRequest) (*emptypb.Empty, error) {
	updated, err := s.TTRPCTaskService.Update(ctx, r)
	if err != nil {
		return updated, err
	}
	c := s.container(r.GetID())
	if c == nil {
		return updated, nil
	}
	return updated, errgrpc.ToGRPC(c.fence.AfterResize())
}

// Kill passes the signal to the supervisor, which may start the stop sequence and deliver the
// signal later. A signal for an exec process is never delayed. Neither is a signal for all
// processes, which is containerd's clean-up after an exit, or an operator's last resort.
func (s *service) Kill(ctx context.Context, r *taskapi.KillRequest) (*emptypb.Empty, error) {
	if r.GetExecID() != "" || r.GetAll() {
		return s.TTRPCTaskService.Kill(ctx, r)
	}
	deliverNow := s.supervisor.Kill(ctx, r.GetID(), syscall.Signal(r.GetSignal()))
	if deliverNow {
		return s.TTRPCTaskService.Kill(ctx, r)
	}
	return &emptypb.Empty{}, nil
}

// killNow sends a signal to a container's init process, without the stop sequence.
func (s *service) killNow(ctx context.Context, id string, signal syscall.Signal) error {
	_, err := s.TTRPCTaskService.Kill(ctx, &taskapi.KillRequest{ID: id, Signal: uint32(signal)})
	return errgrpc.ToNative(err)
}

func (s *service) resume(ctx context.Context, id string) error {
	_, err := s.Resume(ctx, &taskapi.ResumeRequest{ID: id})
	return errgrpc.ToNative(err)
}

// Wait replaces the exit code of an interrupted workload. State, Delete and the events report the same code.
func (s *service) Wait(ctx context.Context, r *taskapi.WaitRequest) (*taskapi.WaitResponse, error) {
	exit, err := s.TTRPCTaskService.Wait(ctx, r)
	if err != nil {
		return exit, err
	}
	if r.GetExecID() == "" {
		exit.ExitStatus = s.supervisor.Exited(r.GetID(), exit.GetExitStatus())
	}
	return exit, nil
}

// State replaces the exit code of an interrupted workload.
func (s *service) State(ctx context.Context, r *taskapi.StateRequest) (*taskapi.StateResponse, error) {
	state, err := s.TTRPCTaskService.State(ctx, r)
	if err != nil {
		return state, err
	}
	// runc can report a container as stopped before the shim has its exit status.
	hasExitStatus := state.GetStatus() == task.Status_STOPPED && state.GetExitedAt().GetSeconds() > 0
	if r.GetExecID() == "" && hasExitStatus {
		state.ExitStatus = s.supervisor.Exited(r.GetID(), state.GetExitStatus())
	}
	return state, nil
}

// Delete replaces the exit code of an interrupted workload, writes the container's
// termination message, and releases the container.
func (s *service) Delete(ctx context.Context, r *taskapi.DeleteRequest) (*taskapi.DeleteResponse, error) {
	if r.GetExecID() != "" {
		return s.TTRPCTaskService.Delete(ctx, r)
	}

	killed := s.killUnstarted(context.WithoutCancel(ctx), r.GetID())
	if killed {
		// The request may have timed out during the wait for Create, and containerd will not retry it.
		ctx = context.WithoutCancel(ctx)
	}
	deleted, err := s.TTRPCTaskService.Delete(ctx, r)
	if err != nil {
		return deleted, err
	}

	deleted.ExitStatus = s.supervisor.Exited(r.GetID(), deleted.GetExitStatus())
	s.supervisor.WriteTerminationMessage(r.GetID())
	s.release(r.GetID())
	return deleted, nil
}

// release forgets a container on the second of two calls. One call is for the reply to Delete,
// and the other is for the TaskDelete event. The reply and the event are sent in either order,
// and both need the container's exit code from the supervisor.
func (s *service) release(id string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	c := s.containers[id]
	if c == nil {
		return
	}
	if !c.releasedOnce {
		c.releasedOnce = true
		return
	}
	delete(s.containers, id)
	s.supervisor.Remove(id)
}
