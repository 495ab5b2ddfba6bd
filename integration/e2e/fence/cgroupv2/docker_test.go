package cgroupv2

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuguard/gpuguard/integration/fencetest"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

// runThroughCRI starts a pod of [fencetest.DockerPod] with the CRI calls that kubelet would make. It supports only
// the fields that such a pod uses. It returns the running pod and the GPUs that were allocated to it.
func runThroughCRI(t *testing.T, n *node.Node, pod *corev1.Pod) (node.Running, []inventory.GPU) {
	t.Helper()
	sandbox := n.NewSandbox()
	available := []inventory.GPU{node.GPUs[1], node.GPUs[3]}
	var allocated []inventory.GPU
	for _, spec := range pod.Spec.Containers {
		if limit, ok := spec.Resources.Limits[node.GPUResource]; ok {
			allocated = available[:limit.Value()]
			sandbox.Allocate(t, spec.Name, fencetest.UUIDs(allocated...)...)
		}
	}
	sandbox.Run(t, node.Guarded)

	running := node.Running{
		UID:    sandbox.UID(),
		In:     map[string]node.Exec{},
		Delete: func() { sandbox.Remove(t) },
	}
	for _, spec := range pod.Spec.Containers {
		container := node.CRIContainer{
			Name:       spec.Name,
			Image:      spec.Image,
			Command:    spec.Command,
			Privileged: spec.SecurityContext != nil,
		}
		for _, volume := range pod.Spec.Volumes {
			if volume.HostPath != nil {
				path := volume.HostPath.Path
				container.Mounts = append(container.Mounts, &cri.Mount{HostPath: path, ContainerPath: path})
			}
		}
		running.In[spec.Name] = sandbox.Start(t, container)
		if spec.Lifecycle != nil {
			node.Must(t, running.In[spec.Name], spec.Lifecycle.PostStart.Exec.Command...)
		}
	}
	return running, allocated
}

func TestNestedDocker(t *testing.T) {
	n := suite.Node(t)
	fencetest.NestedDocker(t, fencetest.Environment{
		Node:          n,
		NoControllers: true,
		Run: func(t *testing.T, pod *corev1.Pod) (node.Running, []inventory.GPU) {
			t.Helper()
			return runThroughCRI(t, n, pod)
		},
	})
}
