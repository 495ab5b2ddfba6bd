package inject

import (
	"os"
	"path/filepath"
	"testing"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/nvidia/devicefilter"
	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

// testCDISpec names its devices by NVML index, which differs from the device minor.
const testCDISpec = `cdiVersion: 0.5.0
kind: nvidia.com/gpu
devices:
- name: all
  containerEdits:
    deviceNodes:
    - {path: /dev/nvidia0, type: c, major: 195}
    - {path: /dev/nvidia1, type: c, major: 195, minor: 1}
- name: "0"
  containerEdits:
    deviceNodes:
    - {path: /dev/nvidia1, type: c, major: 195, minor: 1}
- name: "1"
  containerEdits:
    deviceNodes:
    - {path: /dev/nvidia0, type: c, major: 195}
- name: "2:0"
  containerEdits:
    deviceNodes:
    - {path: /dev/nvidia2, type: c, major: 195, minor: 2}
    - {path: /dev/nvidia-caps/nvidia-cap9, type: c, major: 236, minor: 9}
containerEdits:
  mounts: [{hostPath: /usr/lib/libcuda.so.580, containerPath: /usr/lib/libcuda.so.580}]
  hooks: [{hookName: createContainer, path: /usr/bin/nvidia-cdi-hook}]
`

var testGPUs = []inventory.GPU{{UUID: "GPU-a", Minor: 1}, {UUID: "GPU-b", Minor: 0}, {UUID: "GPU-c", Minor: 2}}

// loadDriverFrom writes the files to a temporary CDI spec directory, and loads the driver from it.
func loadDriverFrom(t *testing.T, files map[string]string) (Driver, error) {
	t.Helper()
	dir := t.TempDir()
	for name, text := range files {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
	}
	return LoadDriver([]string{dir, filepath.Join(dir, "absent")})
}

func devicePaths(spec *specs.Spec) []string {
	var paths []string
	for _, device := range spec.Linux.Devices {
		paths = append(paths, device.Path)
	}
	return paths
}

func TestInject(t *testing.T) {
	driver, err := loadDriverFrom(t, map[string]string{"nvidia.yaml": testCDISpec, "other.yaml": "broken: ["})
	require.NoError(t, err)
	spec := emptySpec()
	require.NoError(t, driver.Inject(spec, testGPUs[:1]))
	assert.Equal(t, []string{"/dev/nvidia1"}, devicePaths(spec))

	spec = emptySpec()
	// In the second iteration, the spec looks as if the device plugin had already injected the driver through CDI.
	for range 2 {
		require.NoError(t, driver.Inject(spec, testGPUs[:2]))
		assert.Len(t, spec.Mounts, 1)
		assert.Len(t, spec.Hooks.CreateContainer, 1)
	}
	require.ErrorContains(t, driver.Check(testGPUs), "has no device for GPU-c (/dev/nvidia2)")
}

func TestInjectAddsAMIGDeviceThatTheCDISpecOmits(t *testing.T) {
	driver, err := loadDriverFrom(t, map[string]string{"nvidia.yaml": testCDISpec})
	require.NoError(t, err)
	migDevice := testGPUs[0]
	migDevice.MIG.Capabilities = [2]inventory.DeviceNode{
		inventory.CapabilityNode(236, 12),
		inventory.CapabilityNode(236, 13),
	}

	spec := emptySpec()
	require.NoError(t, driver.Inject(spec, []inventory.GPU{migDevice}))
	wantPaths := []string{"/dev/nvidia1", "/dev/nvidia-caps/nvidia-cap12", "/dev/nvidia-caps/nvidia-cap13"}
	assert.Equal(t, wantPaths, devicePaths(spec))
	assert.Len(t, spec.Mounts, 1)
}

func TestCommonUsesTheCDISpecThatHasTheGPU(t *testing.T) {
	const oldCDISpec = `cdiVersion: 0.5.0
kind: nvidia.com/gpu
devices: [{name: 0-old, containerEdits: {deviceNodes: [{path: /dev/nvidia7}]}}]
containerEdits: {env: [OLD=1]}
`
	driver, err := loadDriverFrom(t, map[string]string{"nvidia.yaml": testCDISpec, "old.yaml": oldCDISpec})
	require.NoError(t, err)
	assert.Len(t, driver.CommonEdits(testGPUs[:1]).Mounts, 1)
	assert.Equal(t, []string{"OLD=1"}, driver.CommonEdits([]inventory.GPU{{Minor: 7}}).Env)
}

func TestLoadDriverReportsOnlyInvalidNVIDIASpecs(t *testing.T) {
	_, err := loadDriverFrom(t, map[string]string{"nvidia.yaml": "broken: ["})
	require.ErrorContains(t, err, "nvidia.yaml")

	driver, err := loadDriverFrom(t, map[string]string{"other.yaml": "broken: ["})
	require.NoError(t, err)
	assert.False(t, driver.Found())
}

func TestRemoveDenied(t *testing.T) {
	denyAll := specs.LinuxDeviceCgroup{Access: "rwm"}
	allow := func(minor int64) specs.LinuxDeviceCgroup {
		return specs.LinuxDeviceCgroup{Allow: true, Type: "c", Major: new(int64(195)), Minor: &minor}
	}
	spec := &specs.Spec{Linux: &specs.Linux{
		Devices: []specs.LinuxDevice{
			{Path: "/dev/nvidia1", Type: "c", Major: 195, Minor: 1},
			{Path: "/dev/renamed", Type: "c", Major: 195, Minor: 0},
			{Path: "/dev/nvidiactl", Type: "c", Major: 195, Minor: 255},
			{Path: "/dev/block", Type: "b", Major: 195, Minor: 0},
		},
		Resources: &specs.LinuxResources{Devices: []specs.LinuxDeviceCgroup{denyAll, allow(0), allow(1), allow(255)}},
	}}
	RemoveDenied(spec, devicefilter.For(inventory.Host{}, testGPUs[:1], nil))
	assert.Equal(t, []string{"/dev/nvidia1", "/dev/nvidiactl", "/dev/block"}, devicePaths(spec))
	assert.Equal(t, []specs.LinuxDeviceCgroup{denyAll, allow(1), allow(255)}, spec.Linux.Resources.Devices)
}

func TestSetVisibleDevices(t *testing.T) {
	for _, tc := range []struct {
		env  []string
		gpus []inventory.GPU
		want []string
	}{
		{
			env:  []string{"A=1"},
			want: []string{"A=1"},
		},
		{
			env:  []string{"NVIDIA_VISIBLE_DEVICES=all", "NVIDIA_VISIBLE_DEVICES=0"},
			want: []string{"NVIDIA_VISIBLE_DEVICES=void"},
		},
		{
			env:  []string{"NVIDIA_VISIBLE_DEVICES=all", "A=1"},
			gpus: testGPUs[:2],
			want: []string{"A=1", "NVIDIA_VISIBLE_DEVICES=GPU-a,GPU-b"},
		},
	} {
		process := &specs.Process{Env: tc.env}
		SetVisibleDevices(process, tc.gpus)
		assert.Equal(t, tc.want, process.Env)
	}
}
