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

// SMIListing returns the output of "nvidia-smi -L" in a container that sees exactly the given whole GPUs.
func SMIListing(uuids ...string) (text string) {
	for index, uuid := range slices.Sorted(slices.Values(uuids)) {
		text += fmt.Sprintf("GPU %d: Simulated GPU (UUID: %s)\n", index, uuid)
	}
	return text
}

// Allocated returns the whole GPUs that kubelet allocated to a container, in bus order.
func Allocated(t *testing.T, in node.Exec) []inventory.GPU {
	t.Helper()
	ids := node.Must(t, in, "sh", "-c", "echo $"+node.AllocatedVariable)
	gpus := slices.DeleteFunc(slices.Clone(node.GPUs), func(gpu inventory.GPU) bool {
		return !strings.Contains(ids, gpu.UUID)
	})
	require.NotEmpty(t, gpus)
	return gpus
}

// UUIDs returns the UUIDs of the GPUs.
func UUIDs(gpus ...inventory.GPU) (uuids []string) {
	for _, gpu := range gpus {
		uuids = append(uuids, gpu.UUID)
	}
	return uuids
}

// Nodes returns all device nodes of the GPUs, including their DRM nodes.
func Nodes(gpus ...inventory.GPU) (nodes []inventory.DeviceNode) {
	for _, gpu := range gpus {
		nodes = slices.Concat(nodes, gpu.Nodes(), node.DRM(gpu))
	}
	return nodes
}

// FencedNodes returns the device nodes whose access the fence controls on a test node with the given MIG devices. The list
// includes a GPU and a DRM card that the host does not have yet.
func FencedNodes(migDevices ...inventory.GPU) []inventory.DeviceNode {
	return slices.Concat(Nodes(node.GPUs...), Nodes(migDevices...), []inventory.DeviceNode{
		node.MIGConfig, node.MIGMonitor, node.Channel(0), node.Channel(1), node.Channel(2047),
		{Path: "/dev/nvidia9", Major: inventory.Major, Minor: 9},
		{Path: "/dev/dri/card50", Major: inventory.DRMMajor, Minor: 50},
	})
}

// deviceNumber formats the device number of a node as "major:minor".
func deviceNumber(n inventory.DeviceNode) string {
	return fmt.Sprintf("%d:%d", n.Major, n.Minor)
}

// Opened returns the paths of the given device nodes that a process can open. The process creates its own node for
// each device with mknod, so the result does not depend on which nodes exist in /dev.
func Opened(t *testing.T, in node.Exec, nodes []inventory.DeviceNode) []string {
	t.Helper()
	command := []string{"workload", "open"}
	for _, n := range nodes {
		command = append(command, deviceNumber(n))
	}
	openedNumbers := strings.Fields(node.Must(t, in, command...))
	openedNodes := slices.DeleteFunc(slices.Clone(nodes), func(n inventory.DeviceNode) bool {
		return !slices.Contains(openedNumbers, deviceNumber(n))
	})
	return Paths(openedNodes)
}

// Paths returns the paths of the device nodes, sorted and without duplicates.
func Paths(nodes []inventory.DeviceNode) (paths []string) {
	for _, n := range nodes {
		paths = append(paths, n.Path)
	}
	slices.Sort(paths)
	return slices.Compact(paths)
}

// AssertExactly checks that the wanted device nodes exist in a container and can be opened, and that no other node in
// guarded exists or can be opened.
func AssertExactly(t *testing.T, in node.Exec, guarded, wanted []inventory.DeviceNode) {
	t.Helper()
	assert.Equal(t, Paths(wanted), Opened(t, in, guarded), "the devices that the container can open")

	const printExisting = `for path; do if [ -c $path ]; then echo $path; fi; done`
	command := append([]string{"sh", "-c", printExisting, "sh"}, Paths(guarded)...)
	present := strings.Fields(node.Must(t, in, command...))
	assert.ElementsMatch(t, Paths(wanted), present, "the device nodes that exist in /dev")
}
