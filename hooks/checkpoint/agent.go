package checkpoint

import (
	"context"
	"time"

	"github.com/containerd/log"

	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/workload"
)

const (
	// agentTimeout ends a call to the agent well within the grace period of an eviction.
	agentTimeout = time.Second
	// patientAgentTimeout is for a call on which a checkpoint or a Job's retry
	// depends. It allows for a credential plugin that has to run first.
	patientAgentTimeout = 4 * time.Second
)

// Agent is the supervisor's connection to Kubernetes. No checkpoint signal for a stopping container waits for it.
type Agent interface {
	// PodStopping reports a stop, and returns what is known about it.
	PodStopping(context.Context, workload.Pod) (PodStopInfo, error)
	// PodDiskUsage measures what the pod has written to the node's disk.
	PodDiskUsage(context.Context, workload.Pod) (PodUsage, error)
	// MarkPodInterrupted marks the pod as disrupted.
	MarkPodInterrupted(context.Context, workload.Pod, Interruption) error
}

// Deletion is what the API server says about a stopping pod.
type Deletion int

const (
	// DeletionUnknown means that no answer came in time.
	DeletionUnknown Deletion = iota
	// DeletionRequested means that the pod is being deleted, or is gone.
	DeletionRequested
	// DeletionNotRequested means that kubelet is acting on its own.
	DeletionNotRequested
)

// PodStopInfo is what the API server says about a stopping pod. The zero value is no answer.
type PodStopInfo struct {
	Deletion Deletion
	// Cause is empty until Kubernetes has stated a cause. Statement is Kubernetes' message.
	Cause     journal.Cause
	Detail    journal.Detail
	Statement string
	// Delayed names the containers whose stop comes only after their preStop hook.
	Delayed []string
	// Probed names the containers that have a liveness or startup probe.
	Probed []string
	// Restarting is true if kubelet is restarting all of the pod's containers in place.
	Restarting    bool
	StorageLimits []string
}

// PodUsage is how much disk space or memory a pod uses. The zero value is an unknown usage.
type PodUsage struct {
	Bytes int64
	// Complete is false if Bytes is only a lower bound.
	Complete bool
	// ExceededLimit describes a storage limit that the pod has passed. It is empty if there is no such limit.
	ExceededLimit string
}

// goCallAgent runs calls to the agent in the background. The container's deletion and the shim's exit wait for them.
func (s *Supervisor) goCallAgent(c *container, calls func()) {
	c.agentCalls.Add(1)
	s.agentCalls.Go(func() {
		defer c.agentCalls.Done()
		calls()
	})
}

// askAgent returns the zero value if the agent does not answer.
func askAgent[T any](ctx context.Context, timeout time.Duration, pod workload.Pod, call func(context.Context, workload.Pod) (T, error)) T {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	answer, err := call(ctx, pod)
	if err != nil {
		log.G(ctx).WithError(err).Debug("no answer from the agent about the stop")
		var unknown T
		return unknown
	}
	return answer
}
