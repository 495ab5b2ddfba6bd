package inject

import (
	"maps"
	"path"
	"slices"
	"strings"

	specs "github.com/opencontainers/runtime-spec/specs-go"

	"github.com/gpuguard/gpuguard/nvidia/allocation"
	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

// requestDir is a directory in the container. NVIDIA's runtime treats a mount of
// /dev/null below it as a request for the device that the mount point names.
const requestDir = "/var/run/nvidia-container-devices/"

// extraDeviceEnvs are the environment variables that make NVIDIA's runtime add devices other than GPUs.
var extraDeviceEnvs = []string{
	"NVIDIA_IMEX_CHANNELS", "NVIDIA_MIG_CONFIG_DEVICES", "NVIDIA_MIG_MONITOR_DEVICES",
	"NVIDIA_GDS", "NVIDIA_GDRCOPY", "NVIDIA_MOFED", "NVIDIA_NVSWITCH",
}

// IsNVIDIARuntime reports whether an OCI runtime binary is a variant of
// nvidia-container-runtime. These runtimes edit the spec again after the shim.
func IsNVIDIARuntime(binary string) bool {
	return strings.HasPrefix(path.Base(binary), "nvidia-container-runtime")
}

// RestrictRuntimeRequests edits the spec so that it requests the given GPUs from NVIDIA's
// runtime, and nothing else that the device plugin did not request. It covers
// every form of request that the runtime can be configured to accept:
// environment variables, CDI annotations and mounts.
func RestrictRuntimeRequests(spec *specs.Spec, gpus []inventory.GPU, response allocation.AllocateResponse) {
	restrictEnvRequests(spec.Process, gpus, response)
	restrictAnnotationRequests(spec, gpus, response)
	restrictMountRequests(spec, gpus)
}

func restrictEnvRequests(process *specs.Process, gpus []inventory.GPU, response allocation.AllocateResponse) {
	process.Env = slices.DeleteFunc(process.Env, func(entry string) bool {
		name, value, _ := strings.Cut(entry, "=")
		return slices.Contains(extraDeviceEnvs, name) && response.Env[name] != value
	})
	SetVisibleDevices(process, gpus)

	// The runtime gives every GPU to an old CUDA image that does not set NVIDIA_VISIBLE_DEVICES.
	const noDevicesEntry = visibleDevicesEnv + "=" + noDevices
	if len(gpus) == 0 && !slices.Contains(process.Env, noDevicesEntry) {
		process.Env = append(process.Env, noDevicesEntry)
	}
}

func restrictAnnotationRequests(spec *specs.Spec, gpus []inventory.GPU, response allocation.AllocateResponse) {
	maps.DeleteFunc(spec.Annotations, func(key, value string) bool {
		if !strings.Contains(key, "cdi.k8s.io/") {
			return false
		}
		return len(gpus) == 0 || response.Annotations[key] != value
	})
}

// restrictMountRequests replaces the spec's request mounts, if it has any, with one mount for each GPU.
func restrictMountRequests(spec *specs.Spec, gpus []inventory.GPU) {
	if !slices.ContainsFunc(spec.Mounts, isRequestMount) {
		return
	}
	spec.Mounts = slices.DeleteFunc(spec.Mounts, isRequestMount)
	for _, gpu := range gpus {
		spec.Mounts = append(spec.Mounts, BindMount("/dev/null", requestDir+gpu.UUID, "ro"))
	}
}

// isRequestMount reports whether NVIDIA's runtime treats the mount as a request for a
// device. The runtime compares string prefixes, not whole path components.
func isRequestMount(mount specs.Mount) bool {
	return path.Clean(mount.Source) == "/dev/null" &&
		strings.HasPrefix(path.Clean(mount.Destination), path.Clean(requestDir))
}
