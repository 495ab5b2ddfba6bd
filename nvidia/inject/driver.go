package inject

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"tags.cncf.io/container-device-interface/pkg/cdi"
	cdispecs "tags.cncf.io/container-device-interface/specs-go"

	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

const cdiKind = "nvidia.com/gpu"

// sharedNodes are needed with any GPU, and give access to none.
var sharedNodes = []string{"/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools", "/dev/nvidia-modeset"}

// Driver is the host's CDI description of its GPUs and their driver files.
type Driver struct {
	devices []*cdi.Device
}

// LoadDriver reads the CDI specs of kind nvidia.com/gpu. A host may have
// none; a broken spec is an error only when no good one is left.
func LoadDriver(specDirs []string) (Driver, error) {
	// The cache keeps errors for each file, and loads the other files.
	cache, _ := cdi.NewCache(cdi.WithSpecDirs(specDirs...), cdi.WithAutoRefresh(false))
	var driver Driver
	for _, name := range cache.ListDevices() {
		if strings.HasPrefix(name, cdiKind+"=") {
			driver.devices = append(driver.devices, cache.GetDevice(name))
		}
	}
	if driver.Found() {
		return driver, nil
	}
	faults := cache.GetErrors()
	for _, path := range slices.Sorted(maps.Keys(faults)) {
		if strings.Contains(filepath.Base(path), "nvidia") {
			return Driver{}, fmt.Errorf("CDI spec %s: %w", path, errors.Join(faults[path]...))
		}
	}
	return driver, nil
}

// Found reports whether the host has a spec.
func (d Driver) Found() bool { return len(d.devices) > 0 }

// Check reports what would make Inject fail, such as a stale spec or a missing node.
func (d Driver) Check(gpus []inventory.GPU) error {
	return d.Inject(&specs.Spec{Process: &specs.Process{}, Linux: &specs.Linux{}}, gpus)
}

// Inject gives the container its GPUs' nodes and, unless the device plugin
// has already done so, the driver's files.
func (d Driver) Inject(spec *specs.Spec, gpus []inventory.GPU) error {
	if !d.Found() || HasDriver(spec) {
		return missingNodes(spec, gpus).Apply(spec)
	}
	edits, err := d.edits(gpus)
	if err != nil {
		return err
	}
	return edits.Apply(spec)
}

// HasDriver reports whether the spec already mounts the driver's libraries.
func HasDriver(spec *specs.Spec) bool {
	return slices.ContainsFunc(spec.Mounts, func(m specs.Mount) bool {
		return m.Destination == "/usr/local/nvidia" || strings.HasPrefix(filepath.Base(m.Destination), "libcuda.so")
	})
}

func (d Driver) edits(gpus []inventory.GPU) (*cdi.ContainerEdits, error) {
	edits := &cdi.ContainerEdits{}
	seen := map[*cdi.Spec]bool{}
	for _, gpu := range gpus {
		index := slices.IndexFunc(d.devices, func(device *cdi.Device) bool { return isExactly(device, gpu) })
		if index < 0 {
			return nil, fmt.Errorf("CDI spec %s has no device for %s (%s); make it again with nvidia-ctk cdi generate",
				d.devices[0].GetSpec().GetPath(), gpu.UUID, gpu.DevicePath())
		}
		device := d.devices[index]
		if file := device.GetSpec(); !seen[file] {
			seen[file] = true
			edits.Append(&cdi.ContainerEdits{ContainerEdits: &file.ContainerEdits})
		}
		edits.Append(&cdi.ContainerEdits{ContainerEdits: &device.ContainerEdits})
	}
	return edits, nil
}

// isExactly matches by device node: a spec may name its devices by NVML's
// index alone, and the node is what the fence decides.
func isExactly(device *cdi.Device, gpu inventory.GPU) bool {
	found := false
	for _, node := range device.ContainerEdits.DeviceNodes {
		if node.Path == gpu.DevicePath() {
			found = true
		} else if strings.HasPrefix(node.Path, "/dev/nvidia") && !slices.Contains(sharedNodes, node.Path) {
			// Another GPU, as in "all", or a MIG slice's capability.
			return false
		}
	}
	return found
}

func missingNodes(spec *specs.Spec, gpus []inventory.GPU) *cdi.ContainerEdits {
	edits := &cdispecs.ContainerEdits{}
	add := func(node cdispecs.DeviceNode) {
		if !slices.ContainsFunc(spec.Linux.Devices, func(d specs.LinuxDevice) bool { return d.Path == node.Path }) {
			edits.DeviceNodes = append(edits.DeviceNodes, &node)
		}
	}
	for _, gpu := range gpus {
		add(cdispecs.DeviceNode{Path: gpu.DevicePath()})
	}
	for _, path := range sharedNodes {
		if _, err := os.Stat(path); err == nil {
			add(cdispecs.DeviceNode{Path: path})
		}
	}
	return &cdi.ContainerEdits{ContainerEdits: edits}
}
