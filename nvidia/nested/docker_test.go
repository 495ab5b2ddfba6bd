package nested

import (
	"testing"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	cdispecs "tags.cncf.io/container-device-interface/specs-go"

	"github.com/gpuguard/gpuguard/nvidia/allocation"
	"github.com/gpuguard/gpuguard/nvidia/dockergpu"
	"github.com/gpuguard/gpuguard/nvidia/inject"
	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

// addTestDockerSupport calls AddDockerSupport for a pod with two GPUs and a driver that has the given mounts.
func addTestDockerSupport(spec *specs.Spec, driverMounts ...*cdispecs.Mount) *cdispecs.Spec {
	gpuEdits := cdispecs.ContainerEdits{DeviceNodes: []*cdispecs.DeviceNode{{Path: "/dev/nvidia5"}}}
	driverSpec := &cdispecs.Spec{
		Devices:        []cdispecs.Device{{ContainerEdits: gpuEdits}},
		ContainerEdits: cdispecs.ContainerEdits{Mounts: driverMounts},
	}
	devices := allocation.DeviceSet{GPUs: []inventory.GPU{{UUID: "GPU-a", Minor: 5}, {UUID: "GPU-b", Minor: 2}}}
	return AddDockerSupport(spec, DockerSupport{Devices: devices, Driver: inject.ScannedDriver(driverSpec, "/hook")})
}

func TestAddDockerSupportNumbersThePodsGPUsFromZero(t *testing.T) {
	cdiSpec := addTestDockerSupport(&specs.Spec{Linux: &specs.Linux{}})
	for list, wantMinors := range map[string][]int64{
		"all":              {5, 2},
		"0":                {5},
		"1, GPU-a":         {2, 5},
		"nvidia.com/gpu=1": {2},
		"none":             nil,
		"void":             nil,
		"":                 nil,
	} {
		edits, err := dockergpu.Select(cdiSpec, list)
		require.NoError(t, err)
		var minors []int64
		for _, node := range edits.DeviceNodes {
			minors = append(minors, node.Minor)
		}
		assert.Equal(t, wantMinors, minors, list)
	}
	for _, list := range []string{"2", "0,GPU-c", "0,"} {
		_, err := dockergpu.Select(cdiSpec, list)
		require.ErrorContains(t, err, "is not among this pod's GPUs, which are: 0 (GPU-a), 1 (GPU-b)", list)
	}
}

func TestAddDockerSupportUsesContainerPathsAsHostPaths(t *testing.T) {
	spec := &specs.Spec{Linux: &specs.Linux{}, Mounts: []specs.Mount{
		{Source: "/driver/lib", Destination: "/usr/lib/lib"},
		// The container's entrypoint may mount over /run, so this mount is not reused.
		{Source: "/driver/socket", Destination: "/run/socket"},
	}}
	cdiSpec := addTestDockerSupport(spec,
		&cdispecs.Mount{HostPath: "/driver/lib", ContainerPath: "/usr/lib/lib"},
		&cdispecs.Mount{HostPath: "/driver/socket", ContainerPath: "/run/socket"},
	)
	assert.Equal(t, []*cdispecs.Mount{
		{HostPath: "/usr/lib/lib", ContainerPath: "/usr/lib/lib"},
		{HostPath: dockergpu.Dir + "/host/driver/socket", ContainerPath: "/run/socket"},
	}, cdiSpec.ContainerEdits.Mounts)
	assert.Contains(t, spec.Mounts, inject.BindMount("/driver/socket", dockergpu.Dir+"/host/driver/socket", "rw"))
}
