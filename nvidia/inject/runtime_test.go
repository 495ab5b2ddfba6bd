package inject

import (
	"testing"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"

	"github.com/gpuguard/gpuguard/nvidia/allocation"
)

func TestRequestOnly(t *testing.T) {
	greedy := func() *specs.Spec {
		return &specs.Spec{
			Process:     &specs.Process{Env: []string{"NVIDIA_GDS=enabled", "NVIDIA_IMEX_CHANNELS=0,1", "NVIDIA_DRIVER_CAPABILITIES=all"}},
			Annotations: map[string]string{"cdi.k8s.io/plugin": "own", "nvidia.cdi.k8s.io/pod": "all", "other": "kept"},
			Mounts:      []specs.Mount{{Source: "/dev/./null", Destination: "/var/run//nvidia-container-devices/all"}, {Source: "/dev/null", Destination: "/masked"}},
		}
	}
	spec := greedy()
	RequestOnly(spec, gpus[:1], allocation.AllocateResponse{
		Env:         map[string]string{"NVIDIA_GDS": "enabled", "NVIDIA_IMEX_CHANNELS": "0"},
		Annotations: map[string]string{"cdi.k8s.io/plugin": "own"},
	})
	assert.Equal(t, []string{"NVIDIA_GDS=enabled", "NVIDIA_DRIVER_CAPABILITIES=all", "NVIDIA_VISIBLE_DEVICES=GPU-a"}, spec.Process.Env)
	assert.Equal(t, map[string]string{"cdi.k8s.io/plugin": "own", "other": "kept"}, spec.Annotations)
	assert.Equal(t, []specs.Mount{greedy().Mounts[1], BindMount("/dev/null", requestDir+"GPU-a", "ro")}, spec.Mounts)

	spec = greedy()
	RequestOnly(spec, nil, allocation.AllocateResponse{})
	assert.Equal(t, []string{"NVIDIA_DRIVER_CAPABILITIES=all", "NVIDIA_VISIBLE_DEVICES=void"}, spec.Process.Env)
	assert.Equal(t, map[string]string{"other": "kept"}, spec.Annotations)
	assert.Equal(t, greedy().Mounts[1:], spec.Mounts)
}
