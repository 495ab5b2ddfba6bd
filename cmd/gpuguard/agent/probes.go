package agent

import (
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuguard/gpuguard/internal/kubeapi"
)

// containersWithFailedProbe returns the containers whose stop only a failed liveness or startup probe
// can explain, in a pod for which Kubernetes reports no cause. The failure has to be inferred, because
// kubelet reports it only in Events, and a node's credentials are not allowed to read Events.
//
// podAtStop is the pod when the stop began, and pod is its current state. stopTimes has the time at
// which each stopped container was asked to stop.
func containersWithFailedProbe(podAtStop, pod *corev1.Pod, stopTimes map[string]time.Time) (names []string) {
	// Kubelet can restart a container to resize it.
	if isResizing(podAtStop) {
		return nil
	}
	// An eviction stops every container, and kubelet reports the eviction only after all have stopped.
	// A container that runs and was not asked to stop therefore shows that this is not an eviction.
	otherContainerRuns := slices.ContainsFunc(pod.Status.ContainerStatuses, func(s corev1.ContainerStatus) bool {
		return s.State.Running != nil && stopTimes[s.Name].IsZero()
	})

	for i, container := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		stopTime := stopTimes[container.Name]
		if stopTime.IsZero() || !hasProbe(container) {
			continue
		}
		status := kubeapi.ContainerStatus(pod, container.Name)
		if hasOtherStopReason(container, kubeapi.ContainerStatus(podAtStop, container.Name), status) {
			continue
		}

		restarts := terminatedSince(status.LastTerminationState, stopTime) && status.State.Terminated == nil
		terminated := terminatedSince(status.State, stopTime)
		// Kubelet stops a native sidecar when the other containers have ended, so the end of
		// the pod is no evidence that a sidecar's probe failed.
		isSidecar := i < len(pod.Spec.InitContainers)
		endedWithPod := kubeapi.HasEnded(pod) && !isSidecar
		onlyProbeExplainsTermination := terminated && (otherContainerRuns || endedWithPod)
		if restarts || onlyProbeExplainsTermination {
			names = append(names, container.Name)
		}
	}
	return names
}

func isResizing(pod *corev1.Pod) bool {
	return slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.PodResizeInProgress
	})
}

// hasOtherStopReason reports whether kubelet may have stopped the container because its image was
// changed, or because its postStart hook failed. That hook runs before the container counts as running.
// It also reports true if the container is waiting for any reason other than a restart back-off.
func hasOtherStopReason(container corev1.Container, atStop, current corev1.ContainerStatus) bool {
	imageChanged := atStop.ImageID != "" && current.ImageID != atStop.ImageID
	hasPostStartHook := container.Lifecycle != nil && container.Lifecycle.PostStart != nil
	hookMayHaveFailed := hasPostStartHook && atStop.State.Running == nil
	waitsForOtherReason := current.State.Waiting != nil && current.State.Waiting.Reason != "CrashLoopBackOff"
	return imageChanged || hookMayHaveFailed || waitsForOtherReason
}

// terminatedSince reports whether state is a termination at or after since. It compares whole
// seconds, because the API server stores no fractions.
func terminatedSince(state corev1.ContainerState, since time.Time) bool {
	return state.Terminated != nil && !state.Terminated.FinishedAt.Time.Before(since.Truncate(time.Second))
}
