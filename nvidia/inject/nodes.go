package inject

import (
	"os"
	"slices"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"tags.cncf.io/container-device-interface/pkg/cdi"
	cdispecs "tags.cncf.io/container-device-interface/specs-go"

	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

var sharedNodePaths = []string{"/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools", "/dev/nvidia-modeset"}

// IsShared reports whether path is one of the device nodes that all GPUs share.
// Such a node is needed to use any GPU, but gives no access to a GPU by itself.
func IsShared(path string) bool { return slices.Contains(sharedNodePaths, path) }

// CDINode converts a device node to its CDI form, with explicit major and minor
// numbers so that the node does not have to exist in the host's /dev. It may be missing
// there because a driver container has its own /dev, and because capability nodes are
// created on first use. A pod with a user namespace still needs the node on the host,
// because runc bind-mounts it.
func CDINode(node inventory.DeviceNode) *cdispecs.DeviceNode {
	return &cdispecs.DeviceNode{Path: node.Path, Type: "c", Major: int64(node.Major), Minor: int64(node.Minor)}
}

// CDINodes applies [CDINode] to each device node.
func CDINodes(nodes []inventory.DeviceNode) []*cdispecs.DeviceNode {
	var cdiNodes []*cdispecs.DeviceNode
	for _, node := range nodes {
		cdiNodes = append(cdiNodes, CDINode(node))
	}
	return cdiNodes
}

// InjectNodes adds the GPUs' device nodes and the shared device nodes to the spec.
// It skips nodes that the spec already has.
func (d Driver) InjectNodes(spec *specs.Spec, gpus []inventory.GPU) error {
	for _, gpu := range gpus {
		if err := AddNodes(spec, gpu.Nodes()); err != nil {
			return err
		}
	}

	var sharedNodes []*cdispecs.DeviceNode
	for _, node := range d.CommonEdits(gpus).DeviceNodes {
		if IsShared(node.Path) {
			sharedNodes = append(sharedNodes, node)
		}
	}
	for _, path := range sharedNodePaths {
		if _, err := os.Stat(path); err == nil {
			sharedNodes = append(sharedNodes, &cdispecs.DeviceNode{Path: path})
		}
	}
	return addMissingNodes(spec, sharedNodes)
}

// AddNodes adds device nodes to the spec. It skips nodes that the spec already has.
func AddNodes(spec *specs.Spec, nodes []inventory.DeviceNode) error {
	return addMissingNodes(spec, CDINodes(nodes))
}

func addMissingNodes(spec *specs.Spec, nodes []*cdispecs.DeviceNode) error {
	for _, node := range nodes {
		if slices.ContainsFunc(spec.Linux.Devices, func(d specs.LinuxDevice) bool { return d.Path == node.Path }) {
			continue
		}
		if err := applyNodes(spec, node); err != nil {
			return err
		}
	}
	return nil
}

// applyNodes adds device nodes, and the cgroup rules that allow them, to the spec.
func applyNodes(spec *specs.Spec, nodes ...*cdispecs.DeviceNode) error {
	edits := cdi.ContainerEdits{ContainerEdits: &cdispecs.ContainerEdits{DeviceNodes: nodes}}
	return edits.Apply(spec)
}
