package inventory

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// CapsDir has the driver's tables of capabilities.
const CapsDir = "/proc/driver/nvidia-caps"

// MIGDevice is a MIG device: a compute instance inside a GPU instance.
type MIGDevice struct {
	GPUInstance, ComputeInstance uint32
	// Capabilities are the nodes that give access to the two instances.
	Capabilities [2]DeviceNode
}

// CapabilityNode returns the node with the given minor of the nvidia-caps driver.
func CapabilityNode(major, minor uint32) DeviceNode {
	return DeviceNode{Path: fmt.Sprintf("/dev/nvidia-caps/nvidia-cap%d", minor), Major: major, Minor: minor}
}

// readCapabilities returns the minors in the driver's tables, but for those that
// it keeps for GPUs that the host lacks. It returns none if a table cannot be read.
func readCapabilities(dir string, gpus []GPU) (minors []uint32) {
	tables, _ := filepath.Glob(filepath.Join(dir, "*-minors"))
	present := map[string]bool{}
	for _, gpu := range gpus {
		present[fmt.Sprint("gpu", gpu.Minor)] = true
	}
	for _, table := range tables {
		text, err := os.ReadFile(table)
		if err != nil {
			return nil
		}
		for line := range strings.Lines(string(text)) {
			name, digits, _ := strings.Cut(strings.TrimSpace(line), " ")
			gpu, _, ofGPU := strings.Cut(name, "/gi")
			if minor, ok := number(digits); ok && (!ofGPU || present[gpu]) {
				minors = append(minors, minor)
			}
		}
	}
	return minors
}

// readSlices lists the slices that a GPU has now. The driver keeps a directory
// for each instance, as capabilities/gpu<minor>/mig/gi<N>/ci<M>.
func readSlices(driverDir string, parent GPU, capsMajor uint32) (found []GPU) {
	for _, gi := range readInstances(filepath.Join(driverDir, fmt.Sprintf("capabilities/gpu%d/mig", parent.Minor)), "gi") {
		for _, ci := range readInstances(gi.dir, "ci") {
			found = append(found, GPU{BusID: parent.BusID, Minor: parent.Minor, MIG: MIGDevice{
				GPUInstance:     gi.id,
				ComputeInstance: ci.id,
				Capabilities:    [2]DeviceNode{CapabilityNode(capsMajor, gi.minor), CapabilityNode(capsMajor, ci.minor)},
			}})
		}
	}
	return found
}

type instance struct {
	dir       string
	id, minor uint32
}

// readInstances leaves out an instance that goes while it is being read.
func readInstances(dir, prefix string) (found []instance) {
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		id, isInstance := number(strings.TrimPrefix(entry.Name(), prefix))
		if !isInstance {
			continue
		}
		path := filepath.Join(dir, entry.Name())
		if minor, ok := number(readFields(filepath.Join(path, "access"))["DeviceFileMinor"]); ok {
			found = append(found, instance{path, id, minor})
		}
	}
	slices.SortFunc(found, func(a, b instance) int { return cmp.Compare(a.id, b.id) })
	return found
}

// Usable leaves out the GPUs that are cut into slices: only those compute.
func Usable(gpus []GPU) []GPU {
	return slices.DeleteFunc(slices.Clone(gpus), func(gpu GPU) bool {
		return !gpu.IsMIG() && slices.ContainsFunc(gpus, func(other GPU) bool { return other.IsMIG() && other.Minor == gpu.Minor })
	})
}
