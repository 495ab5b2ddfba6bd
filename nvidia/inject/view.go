// Package inject edits an OCI spec so that a container sees its own GPUs,
// with their driver, and no others.
package inject

import (
	"slices"
	"strings"

	specs "github.com/opencontainers/runtime-spec/specs-go"

	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

const visibleDevices = "NVIDIA_VISIBLE_DEVICES"

// noDevices tells NVIDIA's runtime to add nothing.
const noDevices = "void"

// RemoveUngranted takes other workloads' GPUs out of the spec. The kernel
// would refuse them anyway, but tools such as DCGM fail on a node that exists
// and cannot be opened.
func RemoveUngranted(spec *specs.Spec, granted []inventory.GPU) {
	foreign := func(kind string, major, minor int64) bool {
		return kind == "c" && inventory.IsGPU(major, minor) &&
			!slices.ContainsFunc(granted, func(gpu inventory.GPU) bool { return int64(gpu.Minor) == minor })
	}
	spec.Linux.Devices = slices.DeleteFunc(spec.Linux.Devices, func(d specs.LinuxDevice) bool {
		return foreign(d.Type, d.Major, d.Minor)
	})
	if resources := spec.Linux.Resources; resources != nil {
		resources.Devices = slices.DeleteFunc(resources.Devices, func(r specs.LinuxDeviceCgroup) bool {
			return r.Allow && r.Major != nil && r.Minor != nil && foreign(r.Type, *r.Major, *r.Minor)
		})
	}
}

// SetVisibleDevices makes NVIDIA_VISIBLE_DEVICES name the given GPUs, whatever
// the image or the pod put there. With none, it adds no variable.
func SetVisibleDevices(process *specs.Process, gpus []inventory.GPU) {
	count := len(process.Env)
	process.Env = slices.DeleteFunc(process.Env, func(entry string) bool { return strings.HasPrefix(entry, visibleDevices+"=") })
	if len(gpus) > 0 {
		uuids := make([]string, len(gpus))
		for i, gpu := range gpus {
			uuids[i] = gpu.UUID
		}
		process.Env = append(process.Env, visibleDevices+"="+strings.Join(uuids, ","))
	} else if len(process.Env) < count {
		process.Env = append(process.Env, visibleDevices+"="+noDevices)
	}
}

// NarrowProcfs adds the hook that leaves only the granted GPUs in
// /proc/driver/nvidia/gpus: NVIDIA's tools fail where it and NVML disagree,
// and runc takes no mounts below /proc.
func NarrowProcfs(spec *specs.Spec, hookPath, rootfs string, granted []inventory.GPU) {
	args := []string{hookPath, "narrow-procfs", rootfs}
	for _, gpu := range granted {
		args = append(args, gpu.BusID)
	}
	if spec.Hooks == nil {
		spec.Hooks = &specs.Hooks{}
	}
	// A hook with no environment of its own would inherit the image's.
	hook := specs.Hook{Path: hookPath, Args: args, Env: []string{"LANG=C"}}
	spec.Hooks.CreateContainer = append(spec.Hooks.CreateContainer, hook)
}
