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

// service overrides some calls of the stock task service, and passes on the rest.
type service struct {
	taskapi.TTRPCTaskService

	config         *config.Source
	supervisor     *checkpoint.Supervisor
	control        *controlServer
	record         func(journal.Entry)
	pendingCreates pendingCreates

	mu sync.Mutex
	// podFence is shared by the containers of the one pod that a shim serves.
	podFence   *nvidia.Fence
	containers map[string]*container
}

// container is what Create leaves for later calls.
type container struct {
	bundle string
	fence  *nvidia.Container
	// pid is 0 for a container that Start will restore from a checkpoint.
	pid int
	// releasedOnce is guarded by service.mu.
	releasedOnce bool
}

func newService(ctx context.Context, lifetime shutdown.Service) *service {
	s := &service{config: config.NodeSource(), containers: map[string]*container{}}
	records := journal.NodeQueue()
	s.record = func(entry journal.Entry) { records.Add(ctx, entry) }
	s.supervisor = checkpoint.NewSupervisor(ctx, checkpoint.Env{
		Config:     func() config.Checkpoint { return s.config.Current(ctx).Checkpoint },
		NodeConfig: func() eviction.NodeConfig { return eviction.LoadNodeConfig(paths.NodeConfig) },
		Notices:    paths.Notices,
		Record:     s.record,
		Kill:       s.killNow,
		Resume:     s.resume,
		Agent:      agentClient{},
	})
	s.control = &controlServer{ctx: ctx, supervisor: s.supervisor, journal: records, refreshDevices: s.refreshDevices}
	lifetime.RegisterCallback(func(ctx context.Context) error {
		s.control.close()
		s.supervisor.Wait()
		return records.Flush(ctx)
	})
	return s
}

func (s *service) container(id string) *container {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.containers[id]
}

func (s *service) refreshDevices(ctx context.Context) (err error) {
	guards := map[*nvidia.Fence]bool{}
	s.mu.Lock()
	for _, c := range s.containers {
		if c.fence.ReachesNewDevices() {
			guards[c.fence.Fence()] = true
		}
	}
	s.mu.Unlock()
	for guard := range guards {
		err = errors.Join(err, guard.RefreshDevices(ctx))
	}
	return err
}

// Start sets the fence before any of the container's own code runs. If that
// fails, containerd deletes the task as after any failed start.
func (s *service) Start(ctx context.Context, r *taskapi.StartRequest) (*taskapi.StartResponse, error) {
	c := s.container(r.GetID())
	if c == nil || r.GetExecID() != "" {
		return s.TTRPCTaskService.Start(ctx, r)
	}
	// Ask now: once it runs, a privileged process may move itself.
	group := cgroupOf(c.pid)
	var started *taskapi.StartResponse
	var stockErr error
	err := c.fence.Start(group, c.pid, func() error {
		started, stockErr = s.TTRPCTaskService.Start(ctx, r)
		return stockErr
	})
	if err != nil {
		if !errors.Is(err, stockErr) {
			err = errgrpc.ToGRPC(fmt.Errorf("gpuguard: %w", err))
		}
		return nil, err
	}
	if group == nil {
		group = cgroupOf(int(started.GetPid()))
	}
	s.supervisor.Started(r.GetID(), int(started.GetPid()), group)
	return started, nil
}

func cgroupOf(pid int) *cgroup.Group {
	group, err := cgroup.Of(pid)
	if err != nil {
		return nil
	}
	return &group
}

// Exec gives the new process the container's view of its GPUs.
func (s *service) Exec(ctx context.Context, r *taskapi.ExecProcessRequest) (*emptypb.Empty, error) {
	if c := s.container(r.GetID()); c != nil && r.GetSpec() != nil {
		edited, _, err := editJSON(r.GetSpec().GetValue(), c.fence.EditExec)
		if err != nil {
			return nil, errgrpc.ToGRPC(fmt.Errorf("gpuguard: the exec's process: %w", err))
		}
		r.Spec.Value = edited
	}
	return s.TTRPCTaskService.Exec(ctx, r)
}

// Update keeps a privileged container's view of its limits true.
func (s *service) Update(ctx context.Context, r *taskapi.UpdateTaskRequest) (*emptypb.Empty, error) {
	updated, err := s.TTRPCTaskService.Update(ctx, r)
	if c := s.container(r.GetID()); err == nil && c != nil {
		return updated, errgrpc.ToGRPC(c.fence.AfterResize())
	}
	return updated, err
}

// Kill starts the stop sequence. A kill of all processes is containerd's
// clean-up after an exit, or an operator's last resort, and is never delayed.
func (s *service) Kill(ctx context.Context, r *taskapi.KillRequest) (*emptypb.Empty, error) {
	if r.GetExecID() != "" || r.GetAll() || s.supervisor.Kill(ctx, r.GetID(), syscall.Signal(r.GetSignal())) {
		return s.TTRPCTaskService.Kill(ctx, r)
	}
	return &emptypb.Empty{}, nil
}

func (s *service) killNow(ctx context.Context, id string, signal syscall.Signal) error {
	_, err := s.TTRPCTaskService.Kill(ctx, &taskapi.KillRequest{ID: id, Signal: uint32(signal)})
	return errgrpc.ToNative(err)
}

func (s *service) resume(ctx context.Context, id string) error {
	_, err := s.Resume(ctx, &taskapi.ResumeRequest{ID: id})
	return errgrpc.ToNative(err)
}

// Wait reports an interrupted job's exit code, as State, Delete and the events do.
func (s *service) Wait(ctx context.Context, r *taskapi.WaitRequest) (*taskapi.WaitResponse, error) {
	exit, err := s.TTRPCTaskService.Wait(ctx, r)
	if err == nil && r.GetExecID() == "" {
		exit.ExitStatus = s.supervisor.Exited(r.GetID(), exit.GetExitStatus())
	}
	return exit, err
}

// State reports an interrupted job's exit code.
func (s *service) State(ctx context.Context, r *taskapi.StateRequest) (*taskapi.StateResponse, error) {
	state, err := s.TTRPCTaskService.State(ctx, r)
	// runc can call a container stopped before the shim has its exit status.
	if err == nil && r.GetExecID() == "" && state.GetStatus() == task.Status_STOPPED && state.GetExitedAt().GetSeconds() > 0 {
		state.ExitStatus = s.supervisor.Exited(r.GetID(), state.GetExitStatus())
	}
	return state, err
}

// Delete reports an interrupted job's exit code, and forgets the container.
func (s *service) Delete(ctx context.Context, r *taskapi.DeleteRequest) (*taskapi.DeleteResponse, error) {
	if r.GetExecID() == "" && s.killUnstarted(context.WithoutCancel(ctx), r.GetID()) {
		ctx = context.WithoutCancel(ctx)
	}
	deleted, err := s.TTRPCTaskService.Delete(ctx, r)
	if err != nil || r.GetExecID() != "" {
		return deleted, err
	}
	deleted.ExitStatus = s.supervisor.Exited(r.GetID(), deleted.GetExitStatus())
	s.supervisor.WriteTerminationMessage(r.GetID())
	s.release(r.GetID())
	return deleted, nil
}

// release is called for the reply to Delete and for its event. They leave in
// either order and both need the exit code, so the second forgets the container.
func (s *service) release(id string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	c := s.containers[id]
	switch {
	case c == nil:
	case !c.releasedOnce:
		c.releasedOnce = true
	default:
		delete(s.containers, id)
		s.supervisor.Remove(id)
	}
}
