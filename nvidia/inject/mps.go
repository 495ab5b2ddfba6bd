package inject

import (
	"slices"

	specs "github.com/opencontainers/runtime-spec/specs-go"

	"github.com/gpuguard/gpuguard/nvidia/allocation"
)

// MPSMounts connects a container to an MPS daemon. The pipes go where CUDA looks
// by default, since neither an exec nor a prestart hook could be given a variable.
func MPSMounts(mps allocation.MPS) (mounts []specs.Mount) {
	if mps.PipeDir != "" {
		mounts = append(mounts, BindMount(mps.PipeDir, allocation.DefaultMPSPipeDir, "rw"))
	}
	if mps.SharedMemoryDir != "" {
		mounts = append(mounts, BindMount(mps.SharedMemoryDir, "/dev/shm", "rw"))
	}
	return mounts
}

// AddMPS connects a container that has the pod's GPUs, but no allocation of its
// own, to the daemon that shares them.
func AddMPS(spec *specs.Spec, mps allocation.MPS) {
	if !slices.ContainsFunc(spec.Mounts, func(m specs.Mount) bool { return m.Source == mps.PipeDir }) {
		spec.Mounts = append(spec.Mounts, MPSMounts(mps)...)
	}
}
