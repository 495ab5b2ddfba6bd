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

// requestDir is where mounts of /dev/null ask NVIDIA's runtime for devices.
const requestDir = "/var/run/nvidia-container-devices/"

// deviceVariables have NVIDIA's runtime add devices beside the GPUs.
var deviceVariables = []string{
	"NVIDIA_IMEX_CHANNELS", "NVIDIA_MIG_CONFIG_DEVICES", "NVIDIA_MIG_MONITOR_DEVICES",
	"NVIDIA_GDS", "NVIDIA_GDRCOPY", "NVIDIA_MOFED", "NVIDIA_NVSWITCH",
}

// IsNVIDIARuntime reports whether an OCI runtime is one of NVIDIA's, which edit
// the spec again after the shim.
func IsNVIDIARuntime(binary string) bool {
	return strings.HasPrefix(path.Base(binary), "nvidia-container-runtime")
}

// RequestOnly leaves a spec that asks NVIDIA's runtime for the given GPUs, in
// every form that it may be set up to accept, and for nothing more than the
// device plugin asked for.
func RequestOnly(spec *specs.Spec, gpus []inventory.GPU, plugin allocation.AllocateResponse) {
	spec.Process.Env = slices.DeleteFunc(spec.Process.Env, func(entry string) bool {
		name, value, _ := strings.Cut(entry, "=")
		return slices.Contains(deviceVariables, name) && plugin.Env[name] != value
	})
	SetVisibleDevices(spec.Process, gpus)
	// The runtime gives every GPU to an old CUDA image that lacks the variable.
	if void := visibleDevices + "=" + noDevices; len(gpus) == 0 && !slices.Contains(spec.Process.Env, void) {
		spec.Process.Env = append(spec.Process.Env, void)
	}
	maps.DeleteFunc(spec.Annotations, func(key, value string) bool {
		return strings.Contains(key, "cdi.k8s.io/") && (len(gpus) == 0 || plugin.Annotations[key] != value)
	})

	mounts := len(spec.Mounts)
	spec.Mounts = slices.DeleteFunc(spec.Mounts, func(m specs.Mount) bool {
		// The runtime takes any path that begins as the directory's does.
		return path.Clean(m.Source) == "/dev/null" && strings.HasPrefix(path.Clean(m.Destination), path.Clean(requestDir))
	})
	if len(spec.Mounts) < mounts {
		for _, gpu := range gpus {
			spec.Mounts = append(spec.Mounts, BindMount("/dev/null", requestDir+gpu.UUID, "ro"))
		}
	}
}

// BindMount returns a mount of a host's file or directory, "ro" or "rw".
func BindMount(source, destination, access string) specs.Mount {
	return specs.Mount{Source: source, Destination: destination, Type: "bind", Options: []string{"rbind", "rprivate", access}}
}
