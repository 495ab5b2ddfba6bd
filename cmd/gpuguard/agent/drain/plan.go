package drain

import (
	"math"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuguard/gpuguard/hooks/notice"
	"github.com/gpuguard/gpuguard/internal/api/v1"
	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/kubeapi"
)

// This file decides when a pod is evicted. It does no I/O.

const (
	// deadlineMargin is the time for an eviction to reach kubelet, and for the pod's end to reach the API server.
	deadlineMargin = 5 * time.Second
	// exitWait is how long a workload has after its save to exit by itself. A pod that has ended is not evicted, and keeps its logs.
	exitWait = 2 * time.Second
)

// candidate is a pod that runs under the shim.
type candidate struct {
	pod  *corev1.Pod
	shim *api.PodStatusResponse
	// quietSince is the time since which no container has been saving. It is zero while a container is saving.
	quietSince time.Time
}

// situation is a notice that the drain acts on.
type situation struct {
	notice notice.Notice
	// active is true if the notice is imminent, or has already cost a pod its run.
	active bool
	mode   config.Drain
	now    time.Time
	// present has the UIDs of the pods that the shims had when the agent first acted on the notice.
	present map[string]bool
}

// evictionDue reports whether the pod is to be evicted now.
func (s situation) evictionDue(c candidate) bool {
	optedIn := c.shim.GetActsOnNotices()
	covered := s.mode == config.DrainAll || (s.mode == config.DrainOptedIn && optedIn)
	if !covered || !isReplaceable(c.pod) || c.hasEndedForGood() {
		return false
	}

	// While another container is saving, an eviction would cut its time down to the grace period.
	graceSuffices := time.Duration(c.shim.GetTimeoutNanoseconds()) <= gracePeriod(c.pod)
	preventsRestart := optedIn && s.active && c.restartsAfterInterruption() && (graceSuffices || !c.quietSince.IsZero())
	if s.notice.IsShutdown() {
		// The node may only be rebooting, and then the pod comes back with its emptyDirs. But a Job would count two restarts.
		return preventsRestart && metav1.GetControllerOf(c.pod).Kind == "Job" && !hasEmptyDirOnDisk(c.pod)
	}

	justInTime := s.notice.Deadline.Add(-gracePeriod(c.pod) - deadlineMargin)
	started := startTime(c.pod, s.now)
	imminent := s.notice.Imminent(s.now)
	late := s.arrivedLate(c.pod) || (!imminent && started.After(s.notice.Raised))
	switch {
	case late && !started.Before(justInTime.Truncate(time.Second)):
		// The pod may have come in spite of the cordon, and so would its replacement.
		return false
	case preventsRestart:
		return true
	case !optedIn || c.isFinishing():
		return isFirm(s.notice) && !s.now.Before(justInTime)
	case !imminent:
		return false
	case late:
		return !s.now.Before(justInTime)
	case isService(c.pod) && graceSuffices:
		// The replacement can start during the save.
		return true
	case c.quietSince.IsZero():
		return !s.now.Before(s.notice.Deadline.Add(-deadlineMargin))
	default:
		return s.now.Sub(c.quietSince) >= exitWait
	}
}

func hasEmptyDirOnDisk(pod *corev1.Pod) bool {
	return slices.ContainsFunc(pod.Spec.Volumes, func(v corev1.Volume) bool {
		return v.EmptyDir != nil && v.EmptyDir.Medium == corev1.StorageMediumDefault
	})
}

// isFirm reports whether the node will go at the deadline. Maintenance can begin hours
// later, and in a shutdown the pods are stopped by kubelet or by systemd.
func isFirm(n notice.Notice) bool {
	return n.Detail != journal.DetailCloudMaintenance && !n.IsShutdown()
}

// arrivedLate reports whether the pod came to the node after the notice had become imminent.
func (s situation) arrivedLate(pod *corev1.Pod) bool {
	imminentAt := s.notice.ActAt(notice.Lead)
	if imminentAt.Before(s.notice.Raised) {
		imminentAt = s.notice.Raised
	}
	// A pod's start time has no fractions of a second, and is missing at first.
	started := pod.Status.StartTime
	if started == nil || started.Time.Equal(imminentAt.Truncate(time.Second)) {
		return !s.present[string(pod.UID)]
	}
	return started.After(imminentAt)
}

func startTime(pod *corev1.Pod, now time.Time) time.Time {
	if pod.Status.StartTime == nil {
		return now
	}
	return pod.Status.StartTime.Time
}

func gracePeriod(pod *corev1.Pod) time.Duration {
	seconds := int64(corev1.DefaultTerminationGracePeriodSeconds)
	if pod.Spec.TerminationGracePeriodSeconds != nil {
		seconds = min(*pod.Spec.TerminationGracePeriodSeconds, math.MaxInt32)
	}
	return time.Duration(seconds) * time.Second
}

// isReplaceable reports whether an eviction would make a controller start the pod on another node.
func isReplaceable(pod *corev1.Pod) bool {
	controller := metav1.GetControllerOf(pod)
	// The mirror of a static pod is controlled by the Node.
	if controller == nil || controller.Kind == "DaemonSet" || controller.Kind == "Node" {
		return false
	}
	return !kubeapi.IsLeaving(pod)
}

// isService reports whether the pod's controller runs a replacement while the pod is still terminating.
func isService(pod *corev1.Pod) bool {
	kind := metav1.GetControllerOf(pod).Kind
	return kind == "ReplicaSet" || kind == "ReplicationController"
}

// status returns the shim's status of a container, or nil if the container has not started.
func (c candidate) status(container corev1.Container) *api.PodStatusResponse_Container {
	for _, status := range c.shim.GetContainers() {
		if status.GetName() == container.Name {
			return status
		}
	}
	return nil
}

// staysExited reports whether a container has exited, and kubelet will not start it again.
func (c candidate) staysExited(container corev1.Container) bool {
	status := c.status(container)
	return status != nil && !status.GetRunning() && !kubeapi.RestartsAfter(c.pod, container, int32(status.GetExitCode()))
}

// hasEndedForGood reports whether kubelet is about to report the pod as succeeded or failed.
func (c candidate) hasEndedForGood() bool {
	initFailed := slices.ContainsFunc(c.pod.Spec.InitContainers, func(container corev1.Container) bool {
		return c.staysExited(container) && c.status(container).GetExitCode() != 0
	})
	mayRun := func(container corev1.Container) bool { return !c.staysExited(container) }
	return initFailed || !slices.ContainsFunc(c.pod.Spec.Containers, mayRun)
}

// restartsAfterInterruption reports whether kubelet is about to restart an interrupted container on this node.
// A native sidecar does not count, because its restart costs a Job nothing that the pod's eviction would save.
func (c candidate) restartsAfterInterruption() bool {
	initContainers := slices.DeleteFunc(slices.Clone(c.pod.Spec.InitContainers), kubeapi.IsNativeSidecar)
	return slices.ContainsFunc(slices.Concat(initContainers, c.pod.Spec.Containers), func(container corev1.Container) bool {
		status := c.status(container)
		return status.GetInterrupted() && status.GetExitCode() != 0 && !status.GetRunning() && !c.staysExited(container)
	})
}

// isFinishing reports whether the pod's work is complete, so that the pod is likely to succeed if it is left alone.
func (c candidate) isFinishing() bool {
	var succeeded, interrupted bool
	for _, container := range c.pod.Spec.Containers {
		status := c.status(container)
		if status.GetFinished() && c.pod.Spec.RestartPolicy != corev1.RestartPolicyAlways {
			return true
		}
		succeeded = succeeded || (c.staysExited(container) && status.GetExitCode() == 0)
		interrupted = interrupted || status.GetInterrupted()
	}
	return succeeded && !interrupted
}
