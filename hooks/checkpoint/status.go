package checkpoint

import (
	"maps"
	"slices"
	"time"

	"github.com/gpuguard/gpuguard/internal/workload"
)

// PodStatus is the state of a shim's pod. The agent decides from it when to evict the pod for a notice.
type PodStatus struct {
	// Pod is the zero value if the shim has no pod, or if the pod's sandbox has exited.
	Pod           workload.Pod
	ActsOnNotices bool
	// Timeout is the pod's checkpoint-timeout, or 0 if the pod has none.
	Timeout time.Duration
	// Containers has the latest instance of each container that has started.
	Containers []ContainerStatus
}

// ContainerStatus is the state of one container.
type ContainerStatus struct {
	Name    string
	Running bool
	Saving  bool
	// Interrupted is true if the container's exit was an interruption, or would be an interruption now.
	Interrupted bool
	// Finished is true if the workload has said that its work is complete.
	Finished bool
	// ExitCode is the code that containerd was told. It is 0 while the container is running.
	ExitCode uint32
}

// Status acts on the stored notices, and then returns the state of the pod.
func (s *Supervisor) Status() PodStatus {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.pod.sandboxID == "" {
		return PodStatus{}
	}
	// A shim that has missed a broadcast must not report that nothing is saving.
	previous := s.notices
	s.loadNotices()
	if !slices.Equal(previous, s.notices) || s.timerIsDue() {
		s.run()
	}

	byName := maps.Clone(s.pod.exited)
	for _, c := range s.running() {
		byName[c.Name] = ContainerStatus{
			Name:        c.Name,
			Running:     true,
			Saving:      s.machine.MayBeSaving(time.Now(), c.state),
			Interrupted: s.machine.Interrupted(time.Now(), c.state),
			Finished:    c.state.Finished(),
		}
	}
	return PodStatus{
		Pod:           s.pod.Pod,
		ActsOnNotices: s.pod.actsOnNotices(),
		Timeout:       s.pod.policy.Timeout,
		Containers:    slices.Collect(maps.Values(byName)),
	}
}

func (s *Supervisor) timerIsDue() bool {
	wake := s.machine.Wake()
	return !wake.IsZero() && !time.Now().Before(wake)
}
