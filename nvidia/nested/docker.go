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

// cdiVersion is the first with names that begin with a digit.
const cdiVersion = "0.5.0"

// DockerSupport is what a privileged container's Docker daemon is to hand on.
type DockerSupport struct {
	Devices allocation.DeviceSet
	Host    inventory.Host
	Driver  inject.Driver
	// HookPath and SpecPath are the host's files for the [kit].
	HookPath, SpecPath string
	// Chained is set if NVIDIA's runtime is beneath the shim.
	Chained bool
}

// CanAddDockerSupport reports whether the kit's mount points would stay out of the
// pod's volumes, which may be read-only or the host's.
func CanAddDockerSupport(spec *specs.Spec) bool {
	return !slices.ContainsFunc(spec.Mounts, func(m specs.Mount) bool { return within(dockergpu.Dir, m.Destination) })
}

// AddDockerSupport adds the kit to a spec that already has its GPUs, and returns the CDI
// spec that the caller must write to SpecPath. Its host is the container.
func AddDockerSupport(spec *specs.Spec, e DockerSupport) *cdispecs.Spec {
	spec.Mounts = append(spec.Mounts, inject.BindMount(e.HookPath, dockergpu.HookPath, "ro"), inject.BindMount(e.SpecPath, dockergpu.SpecPath, "ro"))

	driver := inject.WithOwnHook(e.Driver.Common(e.Devices.GPUs), dockergpu.HookPath)
	common := cdispecs.ContainerEdits{Hooks: driver.Hooks, DeviceNodes: cdiNodes(e.Devices.Nodes)}
	for _, device := range spec.Linux.Devices {
		if inject.IsShared(device.Path) {
			common.DeviceNodes = append(common.DeviceNodes, inject.CDINode(inventory.DeviceNode{Path: device.Path, Major: uint32(device.Major), Minor: uint32(device.Minor)}))
		}
	}
	handOn := func(source, destination string, options []string) {
		common.Mounts = append(common.Mounts, &cdispecs.Mount{HostPath: reach(spec, source, options), ContainerPath: destination, Options: options})
	}
	for _, mount := range driver.Mounts {
		// /dev/null only marks the spec for NVIDIA's runtime, and a tmpfs has no source.
		if path.IsAbs(mount.HostPath) && mount.HostPath != "/dev/null" {
			handOn(mount.HostPath, mount.ContainerPath, mount.Options)
		}
	}
	for _, mount := range inject.MPSMounts(e.Devices.MPS) {
		handOn(mount.Source, mount.Destination, mount.Options)
	}
	return &cdispecs.Spec{Version: cdiVersion, Kind: inject.Kind, ContainerEdits: common, Devices: devices(e)}
}

// reach returns where the container has a host's file, and mounts it in the kit
// unless it has it in a place that its entrypoint will not cover.
func reach(spec *specs.Spec, source string, options []string) string {
	for _, mount := range spec.Mounts {
		if mount.Source == source && slices.ContainsFunc([]string{"/usr", "/lib", "/lib64"}, func(dir string) bool { return within(mount.Destination, dir) }) {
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

// devices names the GPUs as the toolkit would on a host that had no others. A
// slice also gets a plain number, which is what "--gpus 1" asks for.
func devices(e DockerSupport) (named []cdispecs.Device) {
	gpus := e.Devices.GPUs
	add := func(name string, nodes []inventory.DeviceNode) {
		if name != "" {
			named = append(named, cdispecs.Device{Name: name, ContainerEdits: cdispecs.ContainerEdits{DeviceNodes: cdiNodes(nodes)}})
		}
	}
	var all []inventory.DeviceNode
	slicesSeen := map[string]int{}
	for index, gpu := range gpus {
		nodes := append(gpu.Nodes(), e.Host.DRMOf(gpu)...)
		add(strconv.Itoa(index), nodes)
		add(gpu.UUID, nodes)
		if gpu.IsMIG() {
			add(fmt.Sprintf("%d:%d", slices.Index(inventory.BusIDs(gpus), gpu.BusID), slicesSeen[gpu.BusID]), nodes)
			slicesSeen[gpu.BusID]++
		}
		all = append(all, nodes...)
	}
	add("all", all)
	// That runtime leaves this in NVIDIA_VISIBLE_DEVICES, which CI scripts pass to --gpus.
	if e.Chained {
		add("void", all)
	}
	return named
}

func cdiNodes(nodes []inventory.DeviceNode) (described []*cdispecs.DeviceNode) {
	for _, node := range nodes {
		described = append(described, inject.CDINode(node))
	}
	return described
}

// KeepProcMountable gives the container a second procfs with nothing mounted
// over any part. Without one the kernel lets no user namespace, such as
// rootless Docker's, mount its own.
func KeepProcMountable(spec *specs.Spec) {
	spec.Mounts = append(spec.Mounts, specs.Mount{Destination: dockergpu.Dir + "/proc", Type: "proc", Source: "proc", Options: []string{"nosuid", "noexec", "nodev"}})
}
