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

// Kind is the CDI kind of the specs that describe NVIDIA GPUs and their driver.
const Kind = "nvidia.com/gpu"

// Driver is a CDI description of the host's GPUs and their driver files.
type Driver struct {
	devices []cdiDevice
	// source names the CDI spec in error messages.
	source string
	// advice tells the operator, in error messages, how to get an up-to-date spec.
	advice string
}

// cdiDevice is one device of a CDI spec.
type cdiDevice struct {
	// edits apply to this device only.
	edits *cdispecs.ContainerEdits
	// commonEdits apply to every device of the spec. All devices of a spec share the pointer.
	commonEdits *cdispecs.ContainerEdits
}

// LoadDriver reads the host's CDI specs of kind nvidia.com/gpu. It is not an error
// if the host has no such spec. An invalid spec with "nvidia" in its file name is
// an error only if no valid spec describes a GPU.
func LoadDriver(specDirs []string) (Driver, error) {
	cache := loadSpecs(specDirs)
	driver := Driver{advice: "regenerate it with nvidia-ctk cdi generate"}
	for _, name := range cache.ListDevices() {
		if !strings.HasPrefix(name, Kind+"=") {
			continue
		}
		device := cache.GetDevice(name)
		spec := device.GetSpec()
		driver.source = "CDI spec " + spec.GetPath()
		driver.devices = append(driver.devices, cdiDevice{
			edits:       &device.ContainerEdits,
			commonEdits: &spec.ContainerEdits,
		})
	}
	if driver.Found() {
		return driver, nil
	}

	errsByPath := cache.GetErrors()
	for _, path := range slices.Sorted(maps.Keys(errsByPath)) {
		if strings.Contains(filepath.Base(path), "nvidia") {
			return Driver{}, fmt.Errorf("CDI spec %s: %w", path, errors.Join(errsByPath[path]...))
		}
	}
	return driver, nil
}

func loadSpecs(dirs []string) *cdi.Cache {
	// The cache records the errors of each invalid file, and still loads the other files.
	cache, _ := cdi.NewCache(cdi.WithSpecDirs(dirs...), cdi.WithAutoRefresh(false))
	return cache
}

// ScannedDriver returns the driver that the agent's CDI spec describes. The spec is
// nil if the agent has not published one. NVIDIA's hook programs may not be
// installed on the host, so gpuguard-hook replaces the spec's hooks.
func ScannedDriver(spec *cdispecs.Spec, hookPath string) Driver {
	driver := Driver{
		source: "the agent's CDI spec",
		advice: "check that the gpuguard agent is running, and read its log",
	}
	if spec == nil {
		return driver
	}
	commonEdits := ReplaceHooks(spec.ContainerEdits, hookPath)
	for _, device := range spec.Devices {
		edits := ReplaceHooks(device.ContainerEdits, hookPath)
		driver.devices = append(driver.devices, cdiDevice{edits: &edits, commonEdits: &commonEdits})
	}
	return driver
}

// Resolver returns a function that injects the named CDI devices into an empty OCI
// spec and returns that spec. The function reads the directories on its first call.
func Resolver(specDirs []string) func(names []string) (*specs.Spec, error) {
	var cache *cdi.Cache
	return func(names []string) (*specs.Spec, error) {
		if cache == nil {
			cache = loadSpecs(specDirs)
		}
		spec := emptySpec()
		if _, err := cache.InjectDevices(spec, names...); err != nil {
			return nil, fmt.Errorf("%w, in %q", err, specDirs)
		}
		return spec, nil
	}
}

func emptySpec() *specs.Spec {
	return &specs.Spec{Process: &specs.Process{}, Linux: &specs.Linux{}}
}

// Found reports whether a CDI spec with at least one device was found.
func (d Driver) Found() bool { return len(d.devices) > 0 }

// Check returns an error if the CDI spec would prevent a container with the GPUs
// from starting, for example because it was generated before a driver upgrade.
func (d Driver) Check(gpus []inventory.GPU) error {
	if !d.Found() {
		return nil
	}
	edits, err := d.editsFor(gpus)
	if err != nil {
		return err
	}

	var hostPaths []string
	for _, mount := range edits.Mounts {
		hostPaths = append(hostPaths, mount.HostPath)
	}
	for _, hook := range edits.Hooks {
		hostPaths = append(hostPaths, hook.Path)
	}
	for _, path := range hostPaths {
		// Errors for relative names are ignored, because the source of a tmpfs mount is not a path.
		if _, err := os.Stat(path); err != nil && filepath.IsAbs(path) {
			return fmt.Errorf("%s is out of date (%w); %s", d.source, err, d.advice)
		}
	}
	return applyNodes(emptySpec(), edits.DeviceNodes...)
}

// Inject adds the GPUs' device nodes to the spec. It also adds the driver's files,
// unless the device plugin has already added them.
func (d Driver) Inject(spec *specs.Spec, gpus []inventory.GPU) error {
	if !d.Found() || HasDriver(spec) {
		return d.InjectNodes(spec, gpus)
	}
	edits, err := d.editsFor(gpus)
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

// CommonEdits returns the edits that all GPUs need: the driver's files and their hooks.
// A host can have several CDI specs, some of them out of date, so the edits are
// taken from a spec that describes one of the given GPUs.
func (d Driver) CommonEdits(gpus []inventory.GPU) cdispecs.ContainerEdits {
	for _, gpu := range gpus {
		if device, ok := d.findDevice(gpu); ok {
			return *device.commonEdits
		}
	}
	return cdispecs.ContainerEdits{}
}

// editsFor merges the edits of the GPUs. It includes the common edits of each CDI spec only once.
func (d Driver) editsFor(gpus []inventory.GPU) (*cdi.ContainerEdits, error) {
	edits := &cdi.ContainerEdits{ContainerEdits: &cdispecs.ContainerEdits{}}
	seen := map[*cdispecs.ContainerEdits]bool{}
	for _, gpu := range gpus {
		device, ok := d.findDevice(gpu)
		if !ok {
			return nil, fmt.Errorf("%s has no device for %s (%s); %s", d.source, gpu.UUID, gpu.DevicePath(), d.advice)
		}
		if !seen[device.commonEdits] {
			seen[device.commonEdits] = true
			edits.Append(&cdi.ContainerEdits{ContainerEdits: device.commonEdits})
		}
		edits.Append(&cdi.ContainerEdits{ContainerEdits: device.edits})
	}
	return edits, nil
}

// findDevice returns the CDI device for a GPU. It compares device nodes and not names,
// because a spec may name its devices only by NVML index, and because the fence
// allows and denies device nodes.
func (d Driver) findDevice(gpu inventory.GPU) (cdiDevice, bool) {
	wantPaths := map[string]bool{}
	for _, node := range gpu.Nodes() {
		wantPaths[node.Path] = true
	}
	for _, device := range d.devices {
		if maps.Equal(device.gpuNodePaths(), wantPaths) {
			return device, true
		}
	}
	if !gpu.IsMIG() {
		return cdiDevice{}, false
	}

	// NVIDIA's toolkit omits the capability nodes of a MIG device if they do not exist yet.
	// Take the nodes from the inventory, and the common edits from a spec that has the parent GPU.
	for _, device := range d.devices {
		if device.gpuNodePaths()[gpu.DevicePath()] {
			edits := &cdispecs.ContainerEdits{DeviceNodes: CDINodes(gpu.Nodes())}
			return cdiDevice{edits: edits, commonEdits: device.commonEdits}, true
		}
	}
	return cdiDevice{}, false
}

// gpuNodePaths returns the set of the device's /dev/nvidia* nodes, except the nodes that all GPUs share.
func (d cdiDevice) gpuNodePaths() map[string]bool {
	paths := map[string]bool{}
	for _, node := range d.edits.DeviceNodes {
		if strings.HasPrefix(node.Path, "/dev/nvidia") && !IsShared(node.Path) {
			paths[node.Path] = true
		}
	}
	return paths
}
