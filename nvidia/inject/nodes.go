package inject

import (
	"os"
	"slices"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"tags.cncf.io/container-device-interface/pkg/cdi"
	cdispecs "tags.cncf.io/container-device-interface/specs-go"

	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

var sharedNodes = []string{"/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools", "/dev/nvidia-modeset"}

// IsShared reports whether a node is needed with any GPU, and gives access to none.
func IsShared(path string) bool { return slices.Contains(sharedNodes, path) }

// CDINode describes a node by its numbers. The host's /dev need not have it, except for a pod with a user
// namespace, where runc binds it: a driver container keeps its own, and capabilities get theirs at first use.
func CDINode(node inventory.DeviceNode) *cdispecs.DeviceNode {
	return &cdispecs.DeviceNode{Path: node.Path, Type: "c", Major: int64(node.Major), Minor: int64(node.Minor)}
}

// InjectNodes adds those nodes of the GPUs, and shared ones, that the spec lacks.
func (d Driver) InjectNodes(spec *specs.Spec, gpus []inventory.GPU) error {
	for _, gpu := range gpus {
		if err := AddNodes(spec, gpu.Nodes()); err != nil {
			return err
		}
	}
	shared := slices.DeleteFunc(slices.Clone(d.Common(gpus).DeviceNodes), func(node *cdispecs.DeviceNode) bool { return !IsShared(node.Path) })
	for _, path := range sharedNodes {
		if _, err := os.Stat(path); err == nil {
			shared = append(shared, &cdispecs.DeviceNode{Path: path})
		}
	}
	return addMissing(spec, shared...)
}

// AddNodes adds those of the nodes that the spec lacks.
func AddNodes(spec *specs.Spec, nodes []inventory.DeviceNode) error {
	for _, node := range nodes {
		if err := addMissing(spec, CDINode(node)); err != nil {
			return err
		}
	}
	return nil
}

func addMissing(spec *specs.Spec, nodes ...*cdispecs.DeviceNode) error {
	for _, node := range nodes {
		if slices.ContainsFunc(spec.Linux.Devices, func(d specs.LinuxDevice) bool { return d.Path == node.Path }) {
			continue
		}
		edits := cdi.ContainerEdits{ContainerEdits: &cdispecs.ContainerEdits{DeviceNodes: []*cdispecs.DeviceNode{node}}}
		if err := edits.Apply(spec); err != nil {
			return err
		}
	}
	return nil
}
