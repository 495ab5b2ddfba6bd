// Package shim measures gpuguard's shim beside the stock one, on simulated GPUs.
package shim

import (
	"fmt"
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

// workload is a kind of pod with one container.
type workload struct {
	gpu, privileged, checkpoint bool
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

// pod returns one on the node's network, since CNI would add the same to both sides and hide the difference.
func (w workload) pod(n *node.Node) *node.Sandbox {
	pod := n.NewSandbox()
	pod.Config.Linux.SecurityContext.NamespaceOptions = &cri.NamespaceOption{Network: cri.NamespaceMode_NODE}
	if w.checkpoint {
		pod.Config.Annotations = map[string]string{config.AnnotationPrefix + "checkpoint-signal": "SIGUSR1"}
	}
	return pod
}

// record writes kubelet's record of devices, with the pods' own and some neighbours'.
func (w workload) record(b *testing.B, n *node.Node, neighbours int, pods ...*node.Sandbox) {
	b.Helper()
	var entries []node.CheckpointEntry
	for range neighbours {
		entries = append(entries, n.NewSandbox().Entry("main", node.GPUs[3].UUID))
	}
	for _, pod := range pods {
		if w.gpu {
			entries = append(entries, pod.Entry("main", node.GPUs[0].UUID))
		}
	}
	node.WriteCheckpoint(b, entries...)
}

// container asks for its GPU as a runtime expects: NVIDIA's by a variable, and the others as a CDI device.
func (w workload) container(runtime node.Runtime, command ...string) node.CRIContainer {
	c := node.CRIContainer{Name: "main", Image: node.Image("base"), Command: command, Privileged: w.privileged}
	if w.gpu && runtime == node.StockNVIDIA {
		c.Env = []*cri.KeyValue{{Key: "NVIDIA_VISIBLE_DEVICES", Value: []byte(node.GPUs[0].UUID)}}
	} else if w.gpu {
		c.CDIDevices = []*cri.CDIDevice{{Name: fmt.Sprint("nvidia.com/gpu=", node.GPUs[0].UUID)}}
	}
	return c
}

func remove(b *testing.B, pod *node.Sandbox) {
	b.Helper()
	pod.Remove(b)
	require.NoError(b, os.Remove(cgroup.Mountpoint+pod.Config.GetLinux().GetCgroupParent()))
}
