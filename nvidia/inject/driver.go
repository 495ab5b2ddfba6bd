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

// Kind is that of the CDI specs that describe the driver.
const Kind = "nvidia.com/gpu"

// Driver is a CDI description of the host's GPUs and their driver files.
type Driver struct {
	devices []device
	// origin says in an error where the description is from, and remedy how to renew it.
	origin, remedy string
}

// device has the edits for one CDI device, and those that its spec has for all.
type device struct{ own, common *cdispecs.ContainerEdits }

// LoadDriver reads the host's CDI specs of kind nvidia.com/gpu. A host may have
// none; a broken spec is an error only when no good one is left.
func LoadDriver(specDirs []string) (Driver, error) {
	cache := loadSpecs(specDirs)
	driver := Driver{remedy: "make it again with nvidia-ctk cdi generate"}
	for _, name := range cache.ListDevices() {
		if strings.HasPrefix(name, Kind+"=") {
			found := cache.GetDevice(name)
			driver.origin = "CDI spec " + found.GetSpec().GetPath()
			driver.devices = append(driver.devices, device{&found.ContainerEdits, &found.GetSpec().ContainerEdits})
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

func loadSpecs(dirs []string) *cdi.Cache {
	// The cache keeps errors for each file, and loads the other files.
	cache, _ := cdi.NewCache(cdi.WithSpecDirs(dirs...), cdi.WithAutoRefresh(false))
	return cache
}

// ScannedDriver is the driver as the agent has described it, if it has. The
// host may lack NVIDIA's hooks, so gpuguard's take their place.
func ScannedDriver(spec *cdispecs.Spec, hookPath string) Driver {
	driver := Driver{origin: "the agent's CDI spec", remedy: "see that the gpuguard agent runs, and its log"}
	if spec != nil {
		common := new(WithOwnHook(spec.ContainerEdits, hookPath))
		for _, scanned := range spec.Devices {
			driver.devices = append(driver.devices, device{new(WithOwnHook(scanned.ContainerEdits, hookPath)), common})
		}
	}
	return driver
}

// Resolver returns a function that tells what CDI devices would add to an empty
// spec. It reads the directories at its first call.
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

func emptySpec() *specs.Spec { return &specs.Spec{Process: &specs.Process{}, Linux: &specs.Linux{}} }

// Found reports whether there is a spec.
func (d Driver) Found() bool { return len(d.devices) > 0 }

// Check reports what would keep a container with the GPUs from starting, such
// as a spec from before a driver upgrade.
func (d Driver) Check(gpus []inventory.GPU) error {
	if !d.Found() {
		return nil
	}
	edits, err := d.edits(gpus)
	if err != nil {
		return err
	}
	var needed []string
	for _, mount := range edits.Mounts {
		needed = append(needed, mount.HostPath)
	}
	for _, hook := range edits.Hooks {
		needed = append(needed, hook.Path)
	}
	for _, path := range needed {
		// The source of a tmpfs is no path.
		if _, err := os.Stat(path); err != nil && filepath.IsAbs(path) {
			return fmt.Errorf("%s is out of date (%w); %s", d.origin, err, d.remedy)
		}
	}
	return (&cdi.ContainerEdits{ContainerEdits: &cdispecs.ContainerEdits{DeviceNodes: edits.DeviceNodes}}).Apply(emptySpec())
}

// Inject gives the container its GPUs' nodes and, unless the device plugin
// has already done so, the driver's files.
func (d Driver) Inject(spec *specs.Spec, gpus []inventory.GPU) error {
	if !d.Found() || HasDriver(spec) {
		return d.InjectNodes(spec, gpus)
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

// Common returns the edits that come with any of the GPUs: the driver's files
// and their hooks. A host can have several specs, not all of them current.
func (d Driver) Common(gpus []inventory.GPU) cdispecs.ContainerEdits {
	for _, gpu := range gpus {
		if found, ok := d.find(gpu); ok {
			return *found.common
		}
	}
	return cdispecs.ContainerEdits{}
}

func (d Driver) edits(gpus []inventory.GPU) (*cdi.ContainerEdits, error) {
	edits := &cdi.ContainerEdits{ContainerEdits: &cdispecs.ContainerEdits{}}
	seen := map[*cdispecs.ContainerEdits]bool{}
	for _, gpu := range gpus {
		found, ok := d.find(gpu)
		if !ok {
			return nil, fmt.Errorf("%s has no device for %s (%s); %s", d.origin, gpu.UUID, gpu.DevicePath(), d.remedy)
		}
		if !seen[found.common] {
			seen[found.common] = true
			edits.Append(&cdi.ContainerEdits{ContainerEdits: found.common})
		}
		edits.Append(&cdi.ContainerEdits{ContainerEdits: found.own})
	}
	return edits, nil
}

// find matches by device nodes: a spec may name its devices by NVML's index
// alone, and the nodes are what the fence decides.
func (d Driver) find(gpu inventory.GPU) (device, bool) {
	wanted := map[string]bool{}
	byNumber := &cdispecs.ContainerEdits{}
	for _, node := range gpu.Nodes() {
		wanted[node.Path] = true
		byNumber.DeviceNodes = append(byNumber.DeviceNodes, CDINode(node))
	}
	if i := slices.IndexFunc(d.devices, func(c device) bool { return maps.Equal(c.gpuNodes(), wanted) }); i >= 0 {
		return d.devices[i], true
	}
	// The toolkit leaves out a slice's capabilities if nothing has made their nodes yet.
	if i := slices.IndexFunc(d.devices, func(c device) bool { return c.gpuNodes()[gpu.DevicePath()] }); i >= 0 && gpu.IsMIG() {
		return device{byNumber, d.devices[i].common}, true
	}
	return device{}, false
}

func (d device) gpuNodes() map[string]bool {
	paths := map[string]bool{}
	for _, node := range d.own.DeviceNodes {
		if strings.HasPrefix(node.Path, "/dev/nvidia") && !IsShared(node.Path) {
			paths[node.Path] = true
		}
	}
	return paths
}
