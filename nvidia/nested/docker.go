package nested

import (
	"fmt"
	"path"
	"slices"
	"strconv"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	cdispecs "tags.cncf.io/container-device-interface/specs-go"

	"github.com/gpuguard/gpuguard/nvidia/allocation"
	"github.com/gpuguard/gpuguard/nvidia/dockergpu"
	"github.com/gpuguard/gpuguard/nvidia/inject"
	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

// cdiVersion is the first CDI version that allows a device name to begin with a digit.
const cdiVersion = "0.5.0"

// DockerSupport describes the devices and files that the Docker daemon in a
// privileged container can give to its own containers.
type DockerSupport struct {
	Devices allocation.DeviceSet
	Host    inventory.Host
	Driver  inject.Driver
	// HookPath is the file on the host that is mounted at [dockergpu.HookPath].
	HookPath string
	// SpecPath is the file on the host that is mounted at [dockergpu.SpecPath].
	SpecPath string
	// UsesNVIDIARuntime is true if the shim runs nvidia-container-runtime as its OCI runtime.
	UsesNVIDIARuntime bool
}

// CanAddDockerSupport reports whether [dockergpu.Dir] is outside all of the container's
// mounts. Mount points must not be created in a volume, which may be read-only or a
// directory of the host.
func CanAddDockerSupport(spec *specs.Spec) bool {
	return !slices.ContainsFunc(spec.Mounts, func(m specs.Mount) bool { return isWithin(dockergpu.Dir, m.Destination) })
}

// AddDockerSupport adds the mounts for Docker GPU support to an OCI spec that already has
// its GPUs. It returns a CDI spec, which the caller must write to support.SpecPath. The
// nested Docker daemon reads that spec, so its "host" paths are paths in the container.
func AddDockerSupport(spec *specs.Spec, support DockerSupport) *cdispecs.Spec {
	spec.Mounts = append(spec.Mounts,
		inject.BindMount(support.HookPath, dockergpu.HookPath, "ro"),
		inject.BindMount(support.SpecPath, dockergpu.SpecPath, "ro"),
	)

	driverEdits := inject.ReplaceHooks(support.Driver.CommonEdits(support.Devices.GPUs), dockergpu.HookPath)
	commonEdits := cdispecs.ContainerEdits{
		Hooks:       driverEdits.Hooks,
		DeviceNodes: inject.CDINodes(slices.Concat(support.Devices.Nodes, sharedNodes(spec))),
	}

	addMount := func(source, destination string, options []string) {
		pathInContainer := ensureMounted(spec, source, options)
		commonEdits.Mounts = append(commonEdits.Mounts, &cdispecs.Mount{
			HostPath:      pathInContainer,
			ContainerPath: destination,
			Options:       options,
		})
	}
	for _, mount := range driverEdits.Mounts {
		// The source of a tmpfs is not a path, and a mount of /dev/null is only a marker for NVIDIA's runtime.
		if path.IsAbs(mount.HostPath) && mount.HostPath != "/dev/null" {
			addMount(mount.HostPath, mount.ContainerPath, mount.Options)
		}
	}
	for _, mount := range inject.MPSMounts(support.Devices.MPS) {
		addMount(mount.Source, mount.Destination, mount.Options)
	}

	return &cdispecs.Spec{
		Version:        cdiVersion,
		Kind:           inject.Kind,
		ContainerEdits: commonEdits,
		Devices:        cdiDevices(support),
	}
}

// sharedNodes returns the device nodes in the spec that all GPUs share, such as /dev/nvidiactl.
func sharedNodes(spec *specs.Spec) []inventory.DeviceNode {
	var nodes []inventory.DeviceNode
	for _, device := range spec.Linux.Devices {
		if inject.IsShared(device.Path) {
			nodes = append(nodes, inventory.DeviceNode{
				Path:  device.Path,
				Major: uint32(device.Major),
				Minor: uint32(device.Minor),
			})
		}
	}
	return nodes
}

// ensureMounted returns the path at which the container sees a file of the host. It reuses
// an existing mount only in a system directory, because the container's entrypoint may
// mount over other directories. Otherwise it adds a mount under [dockergpu.Dir].
func ensureMounted(spec *specs.Spec, source string, options []string) string {
	for _, mount := range spec.Mounts {
		if mount.Source == source && isInSystemDir(mount.Destination) {
			return mount.Destination
		}
	}
	access := "rw"
	if slices.Contains(options, "ro") {
		access = "ro"
	}
	destination := path.Join(dockergpu.Dir, "host", source)
	spec.Mounts = append(spec.Mounts, inject.BindMount(source, destination, access))
	return destination
}

func isInSystemDir(name string) bool {
	return isWithin(name, "/usr") || isWithin(name, "/lib") || isWithin(name, "/lib64")
}

// cdiDevices names the GPUs as NVIDIA's toolkit would on a host that had no other GPUs.
// A MIG device also gets a plain index as a name, because "--gpus 1" selects by index.
func cdiDevices(support DockerSupport) []cdispecs.Device {
	var devices []cdispecs.Device
	addDevice := func(name string, nodes []inventory.DeviceNode) {
		edits := cdispecs.ContainerEdits{DeviceNodes: inject.CDINodes(nodes)}
		devices = append(devices, cdispecs.Device{Name: name, ContainerEdits: edits})
	}

	gpus := support.Devices.GPUs
	var allNodes []inventory.DeviceNode
	migCountByBusID := map[string]int{}
	for index, gpu := range gpus {
		nodes := append(gpu.Nodes(), support.Host.DRMNodesOf(gpu)...)
		addDevice(strconv.Itoa(index), nodes)
		if gpu.UUID != "" {
			addDevice(gpu.UUID, nodes)
		}
		if gpu.IsMIG() {
			parentIndex := slices.Index(inventory.BusIDs(gpus), gpu.BusID)
			addDevice(fmt.Sprintf("%d:%d", parentIndex, migCountByBusID[gpu.BusID]), nodes)
			migCountByBusID[gpu.BusID]++
		}
		allNodes = append(allNodes, nodes...)
	}

	addDevice("all", allNodes)
	// With NVIDIA's runtime, NVIDIA_VISIBLE_DEVICES can be "void" in a container that has
	// GPUs. CI scripts pass the value of that variable to --gpus.
	if support.UsesNVIDIARuntime {
		addDevice("void", allNodes)
	}
	return devices
}

// KeepProcMountable gives the container a second procfs mount, with nothing mounted
// over any part of it. The kernel lets a user namespace, as used by rootless Docker,
// mount a new procfs only if such a fully visible procfs already exists.
func KeepProcMountable(spec *specs.Spec) {
	spec.Mounts = append(spec.Mounts, specs.Mount{
		Destination: dockergpu.Dir + "/proc",
		Type:        "proc",
		Source:      "proc",
		Options:     []string{"nosuid", "noexec", "nodev"},
	})
}
