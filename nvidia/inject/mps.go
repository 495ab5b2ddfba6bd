package inject

import (
	"slices"

	specs "github.com/opencontainers/runtime-spec/specs-go"

	"github.com/gpuguard/gpuguard/nvidia/allocation"
)

// MPSMounts returns the mounts that connect a container to a CUDA Multi-Process
// Service (MPS) daemon. The pipe directory is mounted at CUDA's default path,
// because an environment variable with another path could not be set for an exec
// or by a prestart hook.
func MPSMounts(mps allocation.MPS) []specs.Mount {
	var mounts []specs.Mount
	if mps.PipeDir != "" {
		mounts = append(mounts, BindMount(mps.PipeDir, allocation.DefaultMPSPipeDir, "rw"))
	}
	if mps.SharedMemoryDir != "" {
		mounts = append(mounts, BindMount(mps.SharedMemoryDir, "/dev/shm", "rw"))
	}
	return mounts
}

// AddMPS adds the MPS mounts, unless the spec already mounts the pipe directory.
// A container needs them if it uses the pod's GPUs but has no allocation of its own.
func AddMPS(spec *specs.Spec, mps allocation.MPS) {
	hasPipeDir := slices.ContainsFunc(spec.Mounts, func(m specs.Mount) bool { return m.Source == mps.PipeDir })
	if !hasPipeDir {
		spec.Mounts = append(spec.Mounts, MPSMounts(mps)...)
	}
}
