package agent

import (
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
)

// failedProbes returns the stopped containers whose stop only a probe can
// explain, in a pod of which Kubernetes states no cause. Kubelet tells of a probe
// only in Events, which a node may not read. before is the pod as the stop
// began, and stopped has the time of each container's.
func failedProbes(before, pod *corev1.Pod, stopped map[string]time.Time) (names []string) {
	if slices.ContainsFunc(before.Status.Conditions, func(c corev1.PodCondition) bool { return c.Type == corev1.PodResizeInProgress }) {
		return nil
	}
	// An eviction stops them all, and kubelet states it only at the end.
	othersRun := slices.ContainsFunc(pod.Status.ContainerStatuses, func(s corev1.ContainerStatus) bool {
		return s.State.Running != nil && stopped[s.Name].IsZero()
	})
	for i, c := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		at, was, is := stopped[c.Name], statusOf(before, c.Name), statusOf(pod, c.Name)
		// Kubelet also stops a container for a new image, or a hook that fails before it counts as running.
		otherwise := was.ImageID != "" && is.ImageID != was.ImageID || was.State.Running == nil && c.Lifecycle != nil && c.Lifecycle.PostStart != nil ||
			is.State.Waiting != nil && is.State.Waiting.Reason != "CrashLoopBackOff"
		if at.IsZero() || c.LivenessProbe == nil && c.StartupProbe == nil || otherwise {
			continue
		}
		// And a native sidecar once the others have ended.
		isSidecar := i < len(pod.Spec.InitContainers)
		restarts := endedSince(is.LastTerminationState, at) && is.State.Terminated == nil
		if restarts || endedSince(is.State, at) && (othersRun || hasEnded(pod) && !isSidecar) {
			names = append(names, c.Name)
		}
	}
	return names
}

func statusOf(pod *corev1.Pod, name string) corev1.ContainerStatus {
	for _, status := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		if status.Name == name {
			return status
		}
	}
	return corev1.ContainerStatus{}
}

func endedSince(state corev1.ContainerState, at time.Time) bool {
	return state.Terminated != nil && !state.Terminated.FinishedAt.Time.Before(at.Truncate(time.Second))
}
