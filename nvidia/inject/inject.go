// Package inject edits an OCI spec so that a container sees its own GPUs,
// with their driver, and no others.
package inject

import (
	"slices"
	"strings"

	specs "github.com/opencontainers/runtime-spec/specs-go"

	"github.com/gpuguard/gpuguard/nvidia/devicefilter"
	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

const visibleDevices = "NVIDIA_VISIBLE_DEVICES"

// noDevices tells NVIDIA's runtime to add nothing.
const noDevices = "void"

// RemoveDenied takes other workloads' devices out of the spec. The kernel
// would refuse them anyway, but tools such as DCGM fail on a node that exists
// and cannot be opened.
func RemoveDenied(spec *specs.Spec, policy devicefilter.Policy) {
	foreign := func(kind string, major, minor int64) bool {
		return kind == "c" && policy.Denies(uint32(major), uint32(minor))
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
// the image or the pod put there. With none, it adds no variable. Where a UUID is
// not known it says "all", which inside the fence means the same.
func SetVisibleDevices(process *specs.Process, gpus []inventory.GPU) {
	count := len(process.Env)
	process.Env = slices.DeleteFunc(process.Env, func(entry string) bool { return strings.HasPrefix(entry, visibleDevices+"=") })
	if len(gpus) > 0 {
		uuids := make([]string, len(gpus))
		for i, gpu := range gpus {
			uuids[i] = gpu.UUID
		}
		if slices.Contains(uuids, "") {
			uuids = []string{"all"}
		}
		process.Env = append(process.Env, visibleDevices+"="+strings.Join(uuids, ","))
	} else if len(process.Env) < count {
		process.Env = append(process.Env, visibleDevices+"="+noDevices)
	}
}

// RequestedDevices returns what the pod or its image has put in NVIDIA_VISIBLE_DEVICES.
func RequestedDevices(process *specs.Process) (names []string) {
	for _, entry := range process.Env {
		if list, found := strings.CutPrefix(entry, visibleDevices+"="); found {
			names = strings.Split(list, ",")
		}
	}
	return names
}
