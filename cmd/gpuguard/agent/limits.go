package agent

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/gpuguard/gpuguard/internal/kubeapi"
	"github.com/gpuguard/gpuguard/internal/units"
	"github.com/gpuguard/gpuguard/storage/poduse"
)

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

// exceededStorageLimit describes a limit that the pod has passed, or returns "". Kubelet evicts a pod for the size
// limit of an emptyDir, for the limit of a container, and for the sum of the containers' limits.
func exceededStorageLimit(pod *corev1.Pod, usage poduse.Breakdown) string {
	var total int64
	for _, v := range pod.Spec.Volumes {
		if v.EmptyDir == nil {
			continue
		}
		used := usage.EmptyDirs[v.Name]
		if limit := v.EmptyDir.SizeLimit; limit != nil && limit.Sign() > 0 && limit.CmpInt64(used) < 0 {
			return fmt.Sprintf("volume %s has a size limit of %s, and holds %s", v.Name, limit, units.Bytes(used))
		}
		if v.EmptyDir.Medium == corev1.StorageMediumDefault {
			total += used
		}
	}
	for _, c := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		used := usage.Containers[c.Name]
		if limit := c.Resources.Limits.StorageEphemeral(); limit.Sign() > 0 && limit.CmpInt64(used) < 0 {
			return fmt.Sprintf("container %s has an ephemeral-storage limit of %s, and has written %s", c.Name, limit, units.Bytes(used))
		}
		total += used
	}
	if limit := podStorageLimit(pod); limit.Sign() > 0 && limit.CmpInt64(total) < 0 {
		return fmt.Sprintf("the ephemeral-storage limits of the containers add up to %s, and the pod holds %s", &limit, units.Bytes(total))
	}
	return ""
}

// podStorageLimit returns the sum of the limits of the containers that run together, or the limit of an init container if that is higher.
func podStorageLimit(pod *corev1.Pod) (sum resource.Quantity) {
	var highestInit resource.Quantity
	for _, c := range pod.Spec.InitContainers {
		limit := *c.Resources.Limits.StorageEphemeral()
		if kubeapi.IsNativeSidecar(c) {
			sum.Add(limit)
		} else if limit.Cmp(highestInit) > 0 {
			highestInit = limit
		}
	}
	for _, c := range pod.Spec.Containers {
		sum.Add(*c.Resources.Limits.StorageEphemeral())
	}
	if highestInit.Cmp(sum) > 0 {
		return highestInit
	}
	return sum
}
