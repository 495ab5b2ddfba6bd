package cgroupv2

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuguard/gpuguard/integration/fencetest"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

// runThroughCRI does as much of kubelet's work as a pod of [fencetest.DockerPod] needs.
func runThroughCRI(t *testing.T, n *node.Node, pod *corev1.Pod) (node.Running, []inventory.GPU) {
	t.Helper()
	s := n.NewSandbox()
	var own []inventory.GPU
	for _, c := range pod.Spec.Containers {
		if limit, has := c.Resources.Limits[node.GPUResource]; has {
			own = []inventory.GPU{node.GPUs[1], node.GPUs[3]}[:limit.Value()]
			s.Allocate(t, c.Name, fencetest.UUIDs(own...)...)
		}
	}
	s.Run(t, node.Guarded)
	running := node.Running{UID: s.UID(), In: map[string]node.Exec{}, Delete: func() { s.Remove(t) }}
	for _, c := range pod.Spec.Containers {
		container := node.CRIContainer{Name: c.Name, Image: c.Image, Command: c.Command, Privileged: c.SecurityContext != nil}
		for _, volume := range pod.Spec.Volumes {
			if volume.HostPath != nil {
				container.Mounts = append(container.Mounts, &cri.Mount{HostPath: volume.HostPath.Path, ContainerPath: volume.HostPath.Path})
			}
		}
		running.In[c.Name] = s.Start(t, container)
		if c.Lifecycle != nil {
			node.Must(t, running.In[c.Name], c.Lifecycle.PostStart.Exec.Command...)
		}
	}
	return running, own
}

func TestNestedDocker(t *testing.T) {
	n := suite.Node(t)
	fencetest.NestedDocker(t, fencetest.Environment{Node: n, NoControllers: true, Run: func(t *testing.T, pod *corev1.Pod) (node.Running, []inventory.GPU) {
		t.Helper()
		return runThroughCRI(t, n, pod)
	}})
}
