package inject

import (
	"testing"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"

	"github.com/gpuguard/gpuguard/nvidia/allocation"
)

func TestRequestOnly(t *testing.T) {
	unrelatedMount := specs.Mount{Source: "/dev/null", Destination: "/masked"}
	specRequestingEverything := func() *specs.Spec {
		return &specs.Spec{
			Process: &specs.Process{
				Env: []string{"NVIDIA_GDS=enabled", "NVIDIA_IMEX_CHANNELS=0,1", "NVIDIA_DRIVER_CAPABILITIES=all"},
			},
			Annotations: map[string]string{"cdi.k8s.io/plugin": "own", "nvidia.cdi.k8s.io/pod": "all", "other": "kept"},
			Mounts: []specs.Mount{
				{Source: "/dev/./null", Destination: "/var/run//nvidia-container-devices/all"},
				unrelatedMount,
			},
		}
	}

	spec := specRequestingEverything()
	RestrictRuntimeRequests(spec, testGPUs[:1], allocation.AllocateResponse{
		Env:         map[string]string{"NVIDIA_GDS": "enabled", "NVIDIA_IMEX_CHANNELS": "0"},
		Annotations: map[string]string{"cdi.k8s.io/plugin": "own"},
	})
	wantEnv := []string{"NVIDIA_GDS=enabled", "NVIDIA_DRIVER_CAPABILITIES=all", "NVIDIA_VISIBLE_DEVICES=GPU-a"}
	assert.Equal(t, wantEnv, spec.Process.Env)
	assert.Equal(t, map[string]string{"cdi.k8s.io/plugin": "own", "other": "kept"}, spec.Annotations)
	assert.Equal(t, []specs.Mount{unrelatedMount, BindMount("/dev/null", requestDir+"GPU-a", "ro")}, spec.Mounts)

	spec = specRequestingEverything()
	RestrictRuntimeRequests(spec, nil, allocation.AllocateResponse{})
	assert.Equal(t, []string{"NVIDIA_DRIVER_CAPABILITIES=all", "NVIDIA_VISIBLE_DEVICES=void"}, spec.Process.Env)
	assert.Equal(t, map[string]string{"other": "kept"}, spec.Annotations)
	assert.Equal(t, []specs.Mount{unrelatedMount}, spec.Mounts)
}
