package allocation

import (
	"encoding/json"
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	cdi "tags.cncf.io/container-device-interface/specs-go"

	"github.com/gpuguard/gpuguard/integration/fencetest"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/workload"
	"github.com/gpuguard/gpuguard/nvidia/allocation"
	"github.com/gpuguard/gpuguard/nvidia/allocation/podresources"
	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

// gpuDriver offers the GPUs under the given names, with the edits that NVIDIA's toolkit makes.
func gpuDriver(t *testing.T, gpus map[string]inventory.GPU) node.DRADriver {
	t.Helper()
	path := t.TempDir() + "/spec.json"
	node.GenerateCDISpec(t, path)
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	var spec cdi.Spec
	require.NoError(t, json.Unmarshal(text, &spec))
	driver := node.DRADriver{Name: "gpu.nvidia.com", Common: spec.ContainerEdits, Devices: map[string]cdi.ContainerEdits{}}
	for name, gpu := range gpus {
		driver.Devices[name] = spec.Devices[slices.IndexFunc(spec.Devices, func(d cdi.Device) bool { return d.Name == gpu.UUID })].ContainerEdits
	}
	return driver
}

func TestDRAClaims(t *testing.T) {
	n := suite.Node(t)
	made := node.MIGDevice(t, node.GPUs[3], 1, 2)
	first, second, slice, channel := node.GPUs[0], node.GPUs[2], made[1], node.Channel(0)
	n.RunDRADriver(t, gpuDriver(t, map[string]inventory.GPU{"gpu-2": first, "gpu-0": second, "gpu-1-mig-1g5gb-19-1": slice}))
	n.RunDRADriver(t, node.DRADriver{Name: "compute-domain.nvidia.com", Devices: map[string]cdi.ContainerEdits{
		"channel-0": {DeviceNodes: []*cdi.DeviceNode{{Path: channel.Path}}},
	}})
	container := func(name string, claims ...corev1.ResourceClaim) corev1.Container {
		c := node.Container(name)
		c.Image, c.Resources.Claims = n.GlibcImage(t), claims
		return c
	}
	pod := node.Pod("claims", node.Guarded,
		container("one-request", corev1.ResourceClaim{Name: "gpus", Request: "gpu-0"}),
		container("slice", corev1.ResourceClaim{Name: "slice"}, corev1.ResourceClaim{Name: "imex"}),
		container("none"), node.Privileged(container("privileged")))
	pod.Spec.InitContainers = []corev1.Container{container("setup", corev1.ResourceClaim{Name: "gpus"})}
	pod.Spec.InitContainers[0].Command = []string{"nvidia-smi", "-L"}
	n.RunWithClaims(t, pod,
		node.Claim{Name: "gpus", Driver: "gpu.nvidia.com", Devices: []string{"gpu-2", "gpu-0"}},
		node.Claim{Name: "slice", Driver: "gpu.nvidia.com", Devices: []string{"gpu-1-mig-1g5gb-19-1"}},
		node.Claim{Name: "imex", Driver: "compute-domain.nvidia.com", Devices: []string{"channel-0"}})

	assert.Equal(t, fencetest.Listing(first.UUID, second.UUID), node.Must(t, node.Run, "kubectl", "logs", pod.Name, "-c", "setup"))
	for name, wanted := range map[string][]inventory.DeviceNode{
		"one-request": fencetest.Nodes(second),
		"slice":       append(slice.Nodes(), channel),
		"none":        nil,
		"privileged":  append(fencetest.Nodes(first, second, slice), channel),
	} {
		t.Run(name, func(t *testing.T) { fencetest.AssertExactly(t, node.In(pod, name), fencetest.Guarded(made...), wanted) })
	}
	assertDriverOnce(t, node.In(pod, "one-request"))
	assert.Equal(t, slice.UUID+"\n", node.Must(t, node.In(pod, "slice"), "sh", "-c", "echo $NVIDIA_VISIBLE_DEVICES"))
	assert.Contains(t, node.Must(t, node.In(pod, "privileged"), "nvidia-smi", "-L"), slice.UUID)

	// What the agent would answer if kubelet's file were of another format.
	listed, err := podresources.Allocations(t.Context(), "/var/lib/kubelet", workload.Pod{Namespace: pod.Namespace, Name: pod.Name})
	require.NoError(t, err)
	assert.True(t, slices.ContainsFunc(listed, func(a allocation.Allocation) bool {
		return a.Resource == allocation.ClaimPrefix+"compute-domain.nvidia.com" && len(a.IDs) == 1
	}), "%+v", listed)

	neighbour := n.RunPod(t, node.Pod("neighbour", node.Guarded, node.Privileged(node.Container("main"))))
	fencetest.AssertExactly(t, neighbour.In["main"], fencetest.Guarded(made...), nil)
}
