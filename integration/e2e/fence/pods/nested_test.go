package pods

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuguard/gpuguard/integration/incident"
	"github.com/gpuguard/gpuguard/integration/node"
)

var allMinors = []int{0, 1, 2, 3}

func TestPrivilegedContainerReadsItsOwnMemoryLimit(t *testing.T) {
	n := suite.Node(t)
	container := node.Privileged(node.Container("main"))
	container.Resources.Limits = corev1.ResourceList{corev1.ResourceMemory: resource.MustParse("64Mi")}
	pod := node.Pod("limits", node.Guarded, container)
	n.RunPods(t, pod)

	// The command reads the limit as a language runtime does: at the root of the memory mount on cgroup v1, and in
	// the cgroup that /proc/self/cgroup names on cgroup v2.
	const readLimit = `cd /sys/fs/cgroup; cat memory/memory.limit_in_bytes 2>/dev/null || ` +
		`cat .$(cut -d: -f3 /proc/self/cgroup)/memory.max`
	assert.Equal(t, "67108864\n", node.Must(t, node.In(pod, "main"), "sh", "-c", readLimit))

	_, err := n.Runtime.UpdateContainerResources(t.Context(), &cri.UpdateContainerResourcesRequest{
		ContainerId: node.ContainerID(pod),
		Linux:       &cri.LinuxContainerResources{MemoryLimitInBytes: 48 << 20},
	})
	require.NoError(t, err)
	assert.Equal(t, "50331648\n", node.Must(t, node.In(pod, "main"), "sh", "-c", readLimit))
}

func TestNestedDockerIncident(t *testing.T) {
	n := suite.Node(t)
	tests := map[string]incident.CIPod{
		"1 GPU, dockerd in the runner":  {GPUs: 1},
		"2 GPUs, dockerd in the runner": {GPUs: 2},
		"1 GPU, dockerd in a sidecar":   {GPUs: 1, Sidecar: true},
		"2 GPUs, dockerd in a sidecar":  {GPUs: 2, Sidecar: true},
		"the host's cgroups mounted":    {GPUs: 1, HostCgroups: true},
	}
	for name, ciPod := range tests {
		t.Run(name, func(t *testing.T) {
			stock, err := incident.NestedDocker(t.Context(), n, node.Stock, ciPod)
			require.NoError(t, err)
			require.Equal(t, allMinors, stock.Opened, "the nested container must open all GPUs on the stock shim")
			require.Equal(t, allMinors, stock.OpenedAfterMknod)

			guarded, err := incident.NestedDocker(t.Context(), n, node.Guarded, ciPod)
			require.NoError(t, err)
			require.Len(t, guarded.Allocated, ciPod.GPUs)
			assert.Equal(t, guarded.Allocated, guarded.Present)
			assert.Equal(t, guarded.Allocated, guarded.Opened)
			assert.Equal(t, guarded.Allocated, guarded.OpenedAfterMknod)
			assert.True(t, guarded.InPodCgroup)
		})
	}
}
