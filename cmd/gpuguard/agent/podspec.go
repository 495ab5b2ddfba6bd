package agent

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
)

// containersWithPreStopHook returns the names of the containers that kubelet stops only after
// their preStop hook has run. It leaves out native sidecars, which are init containers in the spec.
func containersWithPreStopHook(pod *corev1.Pod) (names []string) {
	for _, c := range pod.Spec.Containers {
		if c.Lifecycle != nil && c.Lifecycle.PreStop != nil {
			names = append(names, c.Name)
		}
	}
	return names
}

// containersWithProbe returns the names of the containers that kubelet stops when a probe fails.
func containersWithProbe(pod *corev1.Pod) (names []string) {
	for _, c := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		if hasProbe(c) {
			names = append(names, c.Name)
		}
	}
	return names
}

func hasProbe(c corev1.Container) bool { return c.LivenessProbe != nil || c.StartupProbe != nil }
