package agent

import (
	"fmt"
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

// describeStorageLimits returns a phrase for each ephemeral-storage limit and emptyDir size limit of the pod.
func describeStorageLimits(pod *corev1.Pod) (limits []string) {
	for _, c := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		if limit, ok := c.Resources.Limits[corev1.ResourceEphemeralStorage]; ok {
			limits = append(limits, fmt.Sprintf("container %s has an ephemeral-storage limit of %s", c.Name, &limit))
		}
	}
	for _, v := range pod.Spec.Volumes {
		if v.EmptyDir != nil && v.EmptyDir.SizeLimit != nil {
			limits = append(limits, fmt.Sprintf("volume %s has a size limit of %s", v.Name, v.EmptyDir.SizeLimit))
		}
	}
	return limits
}
