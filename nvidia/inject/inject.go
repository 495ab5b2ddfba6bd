// Package inject edits an OCI spec so that a container sees its own GPUs and
// the driver's files, but no other GPUs.
package inject

import (
	"slices"
	"strings"

	specs "github.com/opencontainers/runtime-spec/specs-go"

	"github.com/gpuguard/gpuguard/nvidia/devicefilter"
	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

const (
	visibleDevicesEnv = "NVIDIA_VISIBLE_DEVICES"
	// noDevices is the value of NVIDIA_VISIBLE_DEVICES for which NVIDIA's runtime adds nothing.
	noDevices = "void"
)

// RemoveDenied removes the device nodes that the policy denies from the spec,
// together with the cgroup rules that allow them. The kernel would deny access
// anyway, but tools such as DCGM fail on a node that exists and cannot be opened.
func RemoveDenied(spec *specs.Spec, policy devicefilter.Policy) {
	isDenied := func(deviceType string, major, minor int64) bool {
		return deviceType == "c" && policy.Denies(uint32(major), uint32(minor))
	}
	spec.Linux.Devices = slices.DeleteFunc(spec.Linux.Devices, func(device specs.LinuxDevice) bool {
		return isDenied(device.Type, device.Major, device.Minor)
	})

	resources := spec.Linux.Resources
	if resources == nil {
		return
	}
	resources.Devices = slices.DeleteFunc(resources.Devices, func(rule specs.LinuxDeviceCgroup) bool {
		allowsOneDevice := rule.Allow && rule.Major != nil && rule.Minor != nil
		return allowsOneDevice && isDenied(rule.Type, *rule.Major, *rule.Minor)
	})
}

// SetVisibleDevices sets NVIDIA_VISIBLE_DEVICES to the UUIDs of the given GPUs,
// replacing any value from the image or the pod. If there are no GPUs, it sets
// an existing variable to "void" and does not add a missing variable.
func SetVisibleDevices(process *specs.Process, gpus []inventory.GPU) {
	originalCount := len(process.Env)
	process.Env = slices.DeleteFunc(process.Env, func(entry string) bool {
		return strings.HasPrefix(entry, visibleDevicesEnv+"=")
	})
	wasSet := len(process.Env) < originalCount

	switch {
	case len(gpus) > 0:
		process.Env = append(process.Env, visibleDevicesEnv+"="+visibleDevicesValue(gpus))
	case wasSet:
		process.Env = append(process.Env, visibleDevicesEnv+"="+noDevices)
	}
}

// visibleDevicesValue returns the comma-separated UUIDs of the GPUs. If a UUID is
// unknown it returns "all", which selects the same GPUs inside the fence.
func visibleDevicesValue(gpus []inventory.GPU) string {
	uuids := make([]string, len(gpus))
	for i, gpu := range gpus {
		if gpu.UUID == "" {
			return "all"
		}
		uuids[i] = gpu.UUID
	}
	return strings.Join(uuids, ",")
}

// RequestedDevices returns the device names that the pod or its image has put in
// NVIDIA_VISIBLE_DEVICES. If the variable is set more than once, the last value is used.
func RequestedDevices(process *specs.Process) []string {
	var names []string
	for _, entry := range process.Env {
		if list, ok := strings.CutPrefix(entry, visibleDevicesEnv+"="); ok {
			names = strings.Split(list, ",")
		}
	}
	return names
}

// BindMount returns a bind mount of a file or directory on the host. The access mode is "ro" or "rw".
func BindMount(source, destination, access string) specs.Mount {
	return specs.Mount{
		Source:      source,
		Destination: destination,
		Type:        "bind",
		Options:     []string{"rbind", "rprivate", access},
	}
}
