package fence

import (
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuguard/gpuguard/integration/bench"
	"github.com/gpuguard/gpuguard/integration/fencetest"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/paths"
)

// otherPods is the number of other pods in kubelet's device checkpoint.
const otherPods = 7

// newPod sets fence.mode in gpuguard's config file. It returns a pod that will use this mode if it is started
// next, and the entry for the pod's GPUs in kubelet's device checkpoint.
func newPod(b *testing.B, n *node.Node, mode config.Mode, gpus int) (*node.Sandbox, node.CheckpointEntry) {
	b.Helper()
	require.NoError(b, node.WriteFile(paths.Config, fmt.Sprintf("fence.mode = %q", mode)))
	pod := n.NewSandbox()
	pod.Config.Linux.SecurityContext.NamespaceOptions = &cri.NamespaceOption{Network: cri.NamespaceMode_NODE}
	return pod, pod.Entry("main", fencetest.UUIDs(node.GPUs[:gpus]...)...)
}

// writeDeviceCheckpoint writes kubelet's device checkpoint, with the given entry if that entry has any GPUs,
// and with entries for the other pods.
func writeDeviceCheckpoint(b *testing.B, n *node.Node, entry node.CheckpointEntry) {
	b.Helper()
	// Kubelet lists devices by NUMA node.
	const noNUMANode = "-1"
	var entries []node.CheckpointEntry
	if len(entry.DeviceIDs[noNUMANode]) > 0 {
		entries = append(entries, entry)
	}
	for range otherPods {
		entries = append(entries, n.NewSandbox().Entry("main", node.GPUs[3].UUID))
	}
	node.WriteCheckpoint(b, entries...)
}

// timeStart creates a container, starts it and removes it. It returns how long the start took.
func timeStart(b *testing.B, n *node.Node, pod *node.Sandbox, container node.CRIContainer) time.Duration {
	b.Helper()
	id := pod.Create(b, container)
	elapsed := bench.Timed(func() {
		_, err := n.Runtime.StartContainer(b.Context(), &cri.StartContainerRequest{ContainerId: id})
		require.NoError(b, err)
	})
	_, err := n.Runtime.RemoveContainer(b.Context(), &cri.RemoveContainerRequest{ContainerId: id})
	require.NoError(b, err)
	return elapsed
}

// BenchmarkFenceOnAContainer times CRI's StartContainer with the fence off and on. During that call the shim
// both creates and starts the container. In both modes, a GPU is requested as a CDI device.
func BenchmarkFenceOnAContainer(b *testing.B) {
	n := suite.Node(b)
	bench.WriteDriverSpec(b)
	cases := []struct {
		name        string
		gpus        int
		privileged  bool
		annotations map[string]string
	}{
		{name: "plain"},
		{name: "privileged", privileged: true},
		{name: "gpu", gpus: 1},
		{
			name:        "privileged-gpu",
			gpus:        1,
			privileged:  true,
			annotations: map[string]string{config.AnnotationPrefix + "nested": "off"},
		},
		{name: "privileged-gpu-docker", gpus: 1, privileged: true},
	}
	for _, tc := range cases {
		b.Run(tc.name, func(b *testing.B) {
			container := node.CRIContainer{Name: "main", Image: node.Image("base"), Privileged: tc.privileged}
			for _, gpu := range node.GPUs[:tc.gpus] {
				container.CDIDevices = append(container.CDIDevices, &cri.CDIDevice{Name: "nvidia.com/gpu=" + gpu.UUID})
			}
			sampler := func(mode config.Mode) func() time.Duration {
				pod, entry := newPod(b, n, mode, tc.gpus)
				writeDeviceCheckpoint(b, n, entry)
				pod.Config.Annotations = tc.annotations
				pod.Run(b, node.Guarded)
				return func() time.Duration { return timeStart(b, n, pod, container) }
			}
			bench.Compare(b, sampler(config.Off), sampler(config.Enforce))
		})
	}
}

// BenchmarkFenceOnASandbox times CRI's RunPodSandbox with the fence off and on. That call includes the work
// that is done once for each pod: finding its grant, loading the BPF program and reading the driver's CDI spec.
func BenchmarkFenceOnASandbox(b *testing.B) {
	n := suite.Node(b)
	bench.WriteDriverSpec(b)
	cases := []struct {
		name string
		gpus int
	}{
		{name: "plain"},
		{name: "gpu", gpus: 1},
	}
	for _, tc := range cases {
		b.Run(tc.name, func(b *testing.B) {
			sampler := func(mode config.Mode) func() time.Duration {
				return func() time.Duration {
					pod, entry := newPod(b, n, mode, tc.gpus)
					writeDeviceCheckpoint(b, n, entry)
					elapsed := bench.Timed(func() { pod.Run(b, node.Guarded) })
					pod.Remove(b)
					require.NoError(b, os.Remove("/sys/fs/cgroup"+pod.Config.GetLinux().GetCgroupParent()))
					return elapsed
				}
			}
			bench.Compare(b, sampler(config.Off), sampler(config.Enforce))
		})
	}
}
