// Package fencetest holds the checks of the fence that run on every kind of node.
package fencetest

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

// Listing is what "nvidia-smi -L" prints where it finds the given whole GPUs.
func Listing(uuids ...string) (text string) {
	for index, uuid := range slices.Sorted(slices.Values(uuids)) {
		text += fmt.Sprintf("GPU %d: Simulated GPU (UUID: %s)\n", index, uuid)
	}
	return text
}

// Allocated returns the whole GPUs that kubelet gave a container, in bus order.
func Allocated(t *testing.T, in node.Exec) []inventory.GPU {
	t.Helper()
	ids := node.Must(t, in, "sh", "-c", "echo $"+node.AllocatedVariable)
	gpus := slices.DeleteFunc(slices.Clone(node.GPUs), func(gpu inventory.GPU) bool { return !strings.Contains(ids, gpu.UUID) })
	require.NotEmpty(t, gpus)
	return gpus
}

// UUIDs returns those of the GPUs.
func UUIDs(gpus ...inventory.GPU) (uuids []string) {
	for _, gpu := range gpus {
		uuids = append(uuids, gpu.UUID)
	}
	return uuids
}

// Nodes returns all the nodes of the GPUs, those of DRM too.
func Nodes(gpus ...inventory.GPU) (nodes []inventory.DeviceNode) {
	for _, gpu := range gpus {
		nodes = slices.Concat(nodes, gpu.Nodes(), node.DRM(gpu))
	}
	return nodes
}

// Guarded returns the nodes that the fence decides on the test node with the
// given slices, and two of devices that the host does not have yet.
func Guarded(migSlices ...inventory.GPU) []inventory.DeviceNode {
	return slices.Concat(Nodes(node.GPUs...), Nodes(migSlices...), []inventory.DeviceNode{
		node.MIGConfig, node.MIGMonitor, node.Channel(0), node.Channel(1), node.Channel(2047),
		{Path: "/dev/nvidia9", Major: inventory.Major, Minor: 9},
		{Path: "/dev/dri/card50", Major: inventory.DRMMajor, Minor: 50},
	})
}

func number(n inventory.DeviceNode) string { return fmt.Sprintf("%d:%d", n.Major, n.Minor) }

// Opened returns the paths of those nodes whose devices a process can open, even
// if it has to make the node itself.
func Opened(t *testing.T, in node.Exec, nodes []inventory.DeviceNode) []string {
	t.Helper()
	command := []string{"workload", "open"}
	for _, n := range nodes {
		command = append(command, number(n))
	}
	opened := strings.Fields(node.Must(t, in, command...))
	return Paths(slices.DeleteFunc(slices.Clone(nodes), func(n inventory.DeviceNode) bool { return !slices.Contains(opened, number(n)) }))
}

// Paths returns the nodes' paths, sorted and each once.
func Paths(nodes []inventory.DeviceNode) (paths []string) {
	for _, n := range nodes {
		paths = append(paths, n.Path)
	}
	slices.Sort(paths)
	return slices.Compact(paths)
}

// AssertExactly checks that of the guarded nodes, a container has and can open
// the wanted ones and no others.
func AssertExactly(t *testing.T, in node.Exec, guarded, wanted []inventory.DeviceNode) {
	t.Helper()
	assert.Equal(t, Paths(wanted), Opened(t, in, guarded), "the devices that open")
	present := strings.Fields(node.Must(t, in, append([]string{"sh", "-c", `for path; do if [ -c $path ]; then echo $path; fi; done`, "sh"}, Paths(guarded)...)...))
	assert.ElementsMatch(t, Paths(wanted), present, "the nodes in /dev")
}
