package agent

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
)

// This file reads what a pod's spec says about how it stops.

// containersWithPreStopHook leaves out native sidecars, which are among the init containers.
func containersWithPreStopHook(pod *corev1.Pod) (names []string) {
	for _, c := range pod.Spec.Containers {
		if c.Lifecycle != nil && c.Lifecycle.PreStop != nil {
			names = append(names, c.Name)
		}
	}
	return names
}

func storageLimits(pod *corev1.Pod) (limits []string) {
	for _, c := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		if limit, set := c.Resources.Limits[corev1.ResourceEphemeralStorage]; set {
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
