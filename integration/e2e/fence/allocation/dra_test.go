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

// gpuDRADriver returns a DRA driver that offers the GPUs under the given device names. Each device has the container
// edits that NVIDIA's toolkit generates for its GPU.
func gpuDRADriver(t *testing.T, gpus map[string]inventory.GPU) node.DRADriver {
	t.Helper()
	path := t.TempDir() + "/spec.json"
	node.GenerateCDISpec(t, path)
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	var spec cdi.Spec
	require.NoError(t, json.Unmarshal(text, &spec))

	driver := node.DRADriver{
		Name:    "gpu.nvidia.com",
		Common:  spec.ContainerEdits,
		Devices: map[string]cdi.ContainerEdits{},
	}
	for name, gpu := range gpus {
		index := slices.IndexFunc(spec.Devices, func(device cdi.Device) bool { return device.Name == gpu.UUID })
		driver.Devices[name] = spec.Devices[index].ContainerEdits
	}
	return driver
}

func TestDRAClaims(t *testing.T) {
	n := suite.Node(t)
	migDevices := node.CreateMIGDevices(t, node.GPUs[3], 1, 2)
	firstGPU := node.GPUs[0]
	secondGPU := node.GPUs[2]
	migDevice := migDevices[1]
	channel := node.Channel(0)
	n.RunDRADriver(t, gpuDRADriver(t, map[string]inventory.GPU{
		"gpu-2":                firstGPU,
		"gpu-0":                secondGPU,
		"gpu-1-mig-1g5gb-19-1": migDevice,
	}))
	n.RunDRADriver(t, node.DRADriver{
		Name: "compute-domain.nvidia.com",
		Devices: map[string]cdi.ContainerEdits{
			"channel-0": {DeviceNodes: []*cdi.DeviceNode{{Path: channel.Path}}},
		},
	})

	newContainer := func(name string, claims ...corev1.ResourceClaim) corev1.Container {
		container := node.Container(name)
		container.Image = n.GlibcImage(t)
		container.Resources.Claims = claims
		return container
	}
	pod := node.Pod("claims", node.Guarded,
		newContainer("one-request", corev1.ResourceClaim{Name: "gpus", Request: "gpu-0"}),
		newContainer("slice", corev1.ResourceClaim{Name: "slice"}, corev1.ResourceClaim{Name: "imex"}),
		newContainer("none"),
		node.Privileged(newContainer("privileged")))
	pod.Spec.InitContainers = []corev1.Container{newContainer("setup", corev1.ResourceClaim{Name: "gpus"})}
	pod.Spec.InitContainers[0].Command = []string{"nvidia-smi", "-L"}
	n.RunWithClaims(t, pod,
		node.Claim{Name: "gpus", Driver: "gpu.nvidia.com", Devices: []string{"gpu-2", "gpu-0"}},
		node.Claim{Name: "slice", Driver: "gpu.nvidia.com", Devices: []string{"gpu-1-mig-1g5gb-19-1"}},
		node.Claim{Name: "imex", Driver: "compute-domain.nvidia.com", Devices: []string{"channel-0"}})

	initLog := node.Must(t, node.Run, "kubectl", "logs", pod.Name, "-c", "setup")
	assert.Equal(t, fencetest.SMIListing(firstGPU.UUID, secondGPU.UUID), initLog)
	wantByContainer := map[string][]inventory.DeviceNode{
		"one-request": fencetest.Nodes(secondGPU),
		"slice":       append(migDevice.Nodes(), channel),
		"none":        nil,
		"privileged":  append(fencetest.Nodes(firstGPU, secondGPU, migDevice), channel),
	}
	for name, want := range wantByContainer {
		t.Run(name, func(t *testing.T) {
			fencetest.AssertExactly(t, node.In(pod, name), fencetest.FencedNodes(migDevices...), want)
		})
	}
	assertDriverMountedOnce(t, node.In(pod, "one-request"))
	assert.Equal(t, migDevice.UUID+"\n", node.Must(t, node.In(pod, "slice"), "sh", "-c", "echo $NVIDIA_VISIBLE_DEVICES"))
	assert.Contains(t, node.Must(t, node.In(pod, "privileged"), "nvidia-smi", "-L"), migDevice.UUID)

	// If kubelet's checkpoint file had an unknown format, the agent would get the claims from PodResources like this.
	podName := workload.Pod{Namespace: pod.Namespace, Name: pod.Name}
	allocations, err := podresources.Allocations(t.Context(), "/var/lib/kubelet", podName)
	require.NoError(t, err)
	hasChannelClaim := slices.ContainsFunc(allocations, func(a allocation.Allocation) bool {
		return a.Resource == allocation.ClaimPrefix+"compute-domain.nvidia.com" && len(a.IDs) == 1
	})
	assert.True(t, hasChannelClaim, "%+v", allocations)

	neighbour := n.RunPod(t, node.Pod("neighbour", node.Guarded, node.Privileged(node.Container("main"))))
	fencetest.AssertExactly(t, neighbour.In["main"], fencetest.FencedNodes(migDevices...), nil)
}
