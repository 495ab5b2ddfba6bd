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

// neighbours is how many other pods kubelet's record lists.
const neighbours = 7

// newPod returns a pod for which the fence, once the pod runs, is in the given mode.
func newPod(b *testing.B, n *node.Node, mode config.Mode, gpus int) (*node.Sandbox, node.CheckpointEntry) {
	b.Helper()
	require.NoError(b, node.WriteFile(paths.Config, fmt.Sprintf("fence.mode = %q", mode)))
	pod := n.NewSandbox()
	pod.Config.Linux.SecurityContext.NamespaceOptions = &cri.NamespaceOption{Network: cri.NamespaceMode_NODE}
	return pod, pod.Entry("main", fencetest.UUIDs(node.GPUs[:gpus]...)...)
}

func writeRecord(b *testing.B, n *node.Node, own node.CheckpointEntry) {
	b.Helper()
	var entries []node.CheckpointEntry
	if len(own.DeviceIDs["-1"]) > 0 {
		entries = append(entries, own)
	}
	for range neighbours {
		entries = append(entries, n.NewSandbox().Entry("main", node.GPUs[3].UUID))
	}
	node.WriteCheckpoint(b, entries...)
}

// BenchmarkFenceOnAContainer times CRI's StartContainer, in which the shim creates
// and starts it, with the fence off and on. A GPU comes as a CDI device on both sides.
func BenchmarkFenceOnAContainer(b *testing.B) {
	n := suite.Node(b)
	bench.WriteDriverSpec(b)
	for _, c := range []struct {
		name        string
		gpus        int
		privileged  bool
		annotations map[string]string
	}{
		{name: "plain"},
		{name: "privileged", privileged: true},
		{name: "gpu", gpus: 1},
		{name: "privileged-gpu", gpus: 1, privileged: true, annotations: map[string]string{config.AnnotationPrefix + "nested": "off"}},
		{name: "privileged-gpu-docker", gpus: 1, privileged: true},
	} {
		b.Run(c.name, func(b *testing.B) {
			container := node.CRIContainer{Name: "main", Image: node.Image("base"), Privileged: c.privileged}
			for _, gpu := range node.GPUs[:c.gpus] {
				container.CDIDevices = append(container.CDIDevices, &cri.CDIDevice{Name: "nvidia.com/gpu=" + gpu.UUID})
			}
			creator := func(mode config.Mode) func() time.Duration {
				pod, entry := newPod(b, n, mode, c.gpus)
				writeRecord(b, n, entry)
				pod.Config.Annotations = c.annotations
				pod.Run(b, node.Guarded)
				return func() time.Duration {
					id := pod.Create(b, container)
					took := bench.Timed(func() {
						_, err := n.Runtime.StartContainer(b.Context(), &cri.StartContainerRequest{ContainerId: id})
						require.NoError(b, err)
					})
					_, err := n.Runtime.RemoveContainer(b.Context(), &cri.RemoveContainerRequest{ContainerId: id})
					require.NoError(b, err)
					return took
				}
			}
			bench.Compare(b, creator(config.Off), creator(config.Enforce))
		})
	}
}

// BenchmarkFenceOnASandbox times RunPodSandbox, where a pod pays once for its
// grant, the kernel's program and reading the driver's CDI spec.
func BenchmarkFenceOnASandbox(b *testing.B) {
	n := suite.Node(b)
	bench.WriteDriverSpec(b)
	for gpus, name := range []string{"plain", "gpu"} {
		b.Run(name, func(b *testing.B) {
			creator := func(mode config.Mode) func() time.Duration {
				return func() time.Duration {
					pod, entry := newPod(b, n, mode, gpus)
					writeRecord(b, n, entry)
					took := bench.Timed(func() { pod.Run(b, node.Guarded) })
					pod.Remove(b)
					require.NoError(b, os.Remove("/sys/fs/cgroup"+pod.Config.GetLinux().GetCgroupParent()))
					return took
				}
			}
			bench.Compare(b, creator(config.Off), creator(config.Enforce))
		})
	}
}
