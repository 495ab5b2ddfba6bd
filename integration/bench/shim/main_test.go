// Package shim compares gpuguard's shim with containerd's stock runc shim, on simulated GPUs.
package shim

import (
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/cgroup"
	"github.com/gpuguard/gpuguard/internal/config"
)

var suite node.Suite

func TestMain(m *testing.M) { suite.Run(m, node.Options{Kind: node.CgroupV2}) }

// workload describes a pod with one container.
type workload struct {
	gpu        bool
	privileged bool
	checkpoint bool
}

var workloads = []struct {
	name string
	workload
}{
	{"plain", workload{}},
	{"gpu", workload{gpu: true}},
	{"gpu-checkpoint", workload{gpu: true, checkpoint: true}},
	{"gpu-privileged", workload{gpu: true, privileged: true}},
}

// newPod returns a pod that uses the host's network. CNI would add the same time under both shims, and so
// hide the difference between them.
func (w workload) newPod(n *node.Node) *node.Sandbox {
	pod := n.NewSandbox()
	pod.Config.Linux.SecurityContext.NamespaceOptions = &cri.NamespaceOption{Network: cri.NamespaceMode_NODE}
	if w.checkpoint {
		pod.Config.Annotations = map[string]string{config.AnnotationPrefix + "checkpoint-signal": "SIGUSR1"}
	}
	return pod
}

// writeDeviceCheckpoint writes kubelet's device checkpoint, with entries for a number of other pods.
// If the workload uses a GPU, each of the given pods gets an entry too.
func (w workload) writeDeviceCheckpoint(b *testing.B, n *node.Node, otherPods int, pods ...*node.Sandbox) {
	b.Helper()
	var entries []node.CheckpointEntry
	for range otherPods {
		entries = append(entries, n.NewSandbox().Entry("main", node.GPUs[3].UUID))
	}
	for _, pod := range pods {
		if w.gpu {
			entries = append(entries, pod.Entry("main", node.GPUs[0].UUID))
		}
	}
	node.WriteCheckpoint(b, entries...)
}

// container returns the workload's container. It requests its GPU in the way that the runtime expects:
// with an environment variable for nvidia-container-runtime, and otherwise as a CDI device.
func (w workload) container(runtime node.Runtime, command ...string) node.CRIContainer {
	container := node.CRIContainer{Name: "main", Image: node.Image("base"), Command: command, Privileged: w.privileged}
	if !w.gpu {
		return container
	}
	uuid := node.GPUs[0].UUID
	if runtime == node.StockNVIDIA {
		container.Env = []*cri.KeyValue{{Key: "NVIDIA_VISIBLE_DEVICES", Value: []byte(uuid)}}
	} else {
		container.CDIDevices = []*cri.CDIDevice{{Name: "nvidia.com/gpu=" + uuid}}
	}
	return container
}

// removePod removes the pod, and then its cgroup as kubelet would.
func removePod(b *testing.B, pod *node.Sandbox) {
	b.Helper()
	pod.Remove(b)
	require.NoError(b, os.Remove(cgroup.Mountpoint+pod.Config.GetLinux().GetCgroupParent()))
}
