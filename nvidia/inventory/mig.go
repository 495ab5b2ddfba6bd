package inventory

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// CapsDir contains the driver's tables that map each capability to a device minor.
const CapsDir = "/proc/driver/nvidia-caps"

// MIGDevice is a partition of a Multi-Instance GPU (MIG): a compute instance inside a GPU instance.
type MIGDevice struct {
	GPUInstance     uint32
	ComputeInstance uint32
	// Capabilities are the device nodes that give access to the GPU instance and the compute instance, in that order.
	Capabilities [2]DeviceNode
}

// CapabilityNode returns the device node of the nvidia-caps driver with the given numbers.
func CapabilityNode(major, minor uint32) DeviceNode {
	return DeviceNode{Path: fmt.Sprintf("/dev/nvidia-caps/nvidia-cap%d", minor), Major: major, Minor: minor}
}

// readCapabilities returns the minors in the driver's capability tables. It skips the
// minors that the driver reserves for GPUs that the host does not have. It returns
// nil if a table cannot be read.
func readCapabilities(dir string, gpus []GPU) []uint32 {
	tables, _ := filepath.Glob(filepath.Join(dir, "*-minors"))
	presentGPUs := map[string]bool{}
	for _, gpu := range gpus {
		presentGPUs[fmt.Sprintf("gpu%d", gpu.Minor)] = true
	}

	var minors []uint32
	for _, table := range tables {
		text, err := os.ReadFile(table)
		if err != nil {
			return nil
		}
		// A line looks like "gpu1/gi0/access 138", or like "config 1" for a system-wide capability.
		for line := range strings.Lines(string(text)) {
			name, digits, _ := strings.Cut(strings.TrimSpace(line), " ")
			gpuName, _, belongsToGPU := strings.Cut(name, "/gi")
			if belongsToGPU && !presentGPUs[gpuName] {
				continue
			}
			if minor, ok := parseUint32(digits); ok {
				minors = append(minors, minor)
			}
		}
	}
	return minors
}

// readMIGDevices lists the current MIG devices of a GPU. The driver has a directory
// for each instance: capabilities/gpu<minor>/mig/gi<N>/ci<M>.
func readMIGDevices(driverDir string, parent GPU, capsMajor uint32) []GPU {
	migDir := filepath.Join(driverDir, fmt.Sprintf("capabilities/gpu%d/mig", parent.Minor))
	var devices []GPU
	for _, gpuInstance := range readInstances(migDir, "gi") {
		for _, computeInstance := range readInstances(gpuInstance.dir, "ci") {
			mig := MIGDevice{
				GPUInstance:     gpuInstance.id,
				ComputeInstance: computeInstance.id,
				Capabilities: [2]DeviceNode{
					CapabilityNode(capsMajor, gpuInstance.minor),
					CapabilityNode(capsMajor, computeInstance.minor),
				},
			}
			devices = append(devices, GPU{BusID: parent.BusID, Minor: parent.Minor, MIG: mig})
		}
	}
	return devices
}

// migInstance is a GPU instance or a compute instance.
type migInstance struct {
	dir string
	id  uint32
	// minor is the minor of the capability device that gives access to the instance.
	minor uint32
}

// readInstances lists the instances in dir, sorted by ID. Each instance has a subdirectory
// named <prefix><ID>. An instance that is destroyed while it is being read is skipped.
func readInstances(dir, prefix string) []migInstance {
	entries, _ := os.ReadDir(dir)
	var instances []migInstance
	for _, entry := range entries {
		id, isInstance := parseUint32(strings.TrimPrefix(entry.Name(), prefix))
		if !isInstance {
			continue
		}
		instanceDir := filepath.Join(dir, entry.Name())
		access := readFields(filepath.Join(instanceDir, "access"))
		if minor, ok := parseUint32(access["DeviceFileMinor"]); ok {
			instances = append(instances, migInstance{dir: instanceDir, id: id, minor: minor})
		}
	}
	slices.SortFunc(instances, func(a, b migInstance) int { return cmp.Compare(a.id, b.id) })
	return instances
}

// Usable returns the devices that can run a workload. It omits each whole GPU that
// is partitioned into MIG devices, because only its MIG devices can be used.
func Usable(gpus []GPU) []GPU {
	hasMIGDevices := map[uint32]bool{}
	for _, gpu := range gpus {
		if gpu.IsMIG() {
			hasMIGDevices[gpu.Minor] = true
		}
	}
	return slices.DeleteFunc(slices.Clone(gpus), func(gpu GPU) bool {
		return !gpu.IsMIG() && hasMIGDevices[gpu.Minor]
	})
}
