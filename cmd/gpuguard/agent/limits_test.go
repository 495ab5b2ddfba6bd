package agent

import (
	"testing"

	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/gpuguard/gpuguard/storage/poduse"
)

func TestExceededStorageLimit(t *testing.T) {
	limited := func(name string) corev1.Container {
		limits := corev1.ResourceList{corev1.ResourceEphemeralStorage: resource.MustParse("10M")}
		return corev1.Container{Name: name, Resources: corev1.ResourceRequirements{Limits: limits}}
	}
	emptyDir := func(name string, source corev1.EmptyDirVolumeSource) corev1.Volume {
		return corev1.Volume{Name: name, VolumeSource: corev1.VolumeSource{EmptyDir: &source}}
	}
	pod := &corev1.Pod{Spec: corev1.PodSpec{
		Containers: []corev1.Container{limited("a"), limited("b")},
		Volumes: []corev1.Volume{
			emptyDir("small", corev1.EmptyDirVolumeSource{SizeLimit: new(resource.MustParse("1M"))}),
			emptyDir("free", corev1.EmptyDirVolumeSource{}),
			emptyDir("shm", corev1.EmptyDirVolumeSource{Medium: corev1.StorageMediumMemory}),
		},
	}}
	type sizes = map[string]int64
	for want, usage := range map[string]poduse.Breakdown{
		"": {Containers: sizes{"a": 9e6, "b": 9e6}, EmptyDirs: sizes{"small": 1e6, "shm": 1e9}, ImageVolumes: 1e9},
		"volume small has a size limit of 1M, and holds 2 MB":                      {EmptyDirs: sizes{"small": 2e6}},
		"container b has an ephemeral-storage limit of 10M, and has written 11 MB": {Containers: sizes{"b": 11e6}},
		"the ephemeral-storage limits of the containers add up to 20M, and the pod holds 21 MB": {
			Containers: sizes{"a": 1e6}, EmptyDirs: sizes{"free": 20e6},
		},
	} {
		assert.Equal(t, want, exceededStorageLimit(pod, usage))
	}
}
