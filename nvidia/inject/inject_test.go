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

// The devices are named by index, which is not the minor.
const cdiSpec = `cdiVersion: 0.5.0
kind: nvidia.com/gpu
devices:
- {name: all, containerEdits: {deviceNodes: [{path: /dev/nvidia0, type: c, major: 195}, {path: /dev/nvidia1, type: c, major: 195, minor: 1}]}}
- {name: "0", containerEdits: {deviceNodes: [{path: /dev/nvidia1, type: c, major: 195, minor: 1}]}}
- {name: "1", containerEdits: {deviceNodes: [{path: /dev/nvidia0, type: c, major: 195}]}}
- {name: "2:0", containerEdits: {deviceNodes: [{path: /dev/nvidia2, type: c, major: 195, minor: 2}, {path: /dev/nvidia-caps/nvidia-cap9, type: c, major: 236, minor: 9}]}}
containerEdits:
  mounts: [{hostPath: /usr/lib/libcuda.so.580, containerPath: /usr/lib/libcuda.so.580}]
  hooks: [{hookName: createContainer, path: /usr/bin/nvidia-cdi-hook}]
`

var gpus = []inventory.GPU{{UUID: "GPU-a", Minor: 1}, {UUID: "GPU-b", Minor: 0}, {UUID: "GPU-c", Minor: 2}}

func load(t *testing.T, files map[string]string) (Driver, error) {
	t.Helper()
	dir := t.TempDir()
	for name, text := range files {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
	}
	return LoadDriver([]string{dir, filepath.Join(dir, "absent")})
}

func devicePaths(spec *specs.Spec) (paths []string) {
	for _, device := range spec.Linux.Devices {
		paths = append(paths, device.Path)
	}
	return paths
}

func TestInject(t *testing.T) {
	driver, err := load(t, map[string]string{"nvidia.yaml": cdiSpec, "other.yaml": "broken: ["})
	require.NoError(t, err)
	spec := &specs.Spec{Process: &specs.Process{}, Linux: &specs.Linux{}}
	require.NoError(t, driver.Inject(spec, gpus[:1]))
	assert.Equal(t, []string{"/dev/nvidia1"}, devicePaths(spec))

	spec = &specs.Spec{Process: &specs.Process{}, Linux: &specs.Linux{}}
	// The second round stands for a device plugin that has used CDI itself.
	for range 2 {
		require.NoError(t, driver.Inject(spec, gpus[:2]))
		assert.Len(t, spec.Mounts, 1)
		assert.Len(t, spec.Hooks.CreateContainer, 1)
	}
	require.ErrorContains(t, driver.Check(gpus), "has no device for GPU-c (/dev/nvidia2)")
}

func TestASliceNeedsNoDeviceOfItsOwnInTheSpec(t *testing.T) {
	driver, err := load(t, map[string]string{"nvidia.yaml": cdiSpec})
	require.NoError(t, err)
	slice := gpus[0]
	slice.MIG.Capabilities = [2]inventory.DeviceNode{inventory.CapabilityNode(236, 12), inventory.CapabilityNode(236, 13)}
	spec := emptySpec()
	require.NoError(t, driver.Inject(spec, []inventory.GPU{slice}))
	assert.Equal(t, []string{"/dev/nvidia1", "/dev/nvidia-caps/nvidia-cap12", "/dev/nvidia-caps/nvidia-cap13"}, devicePaths(spec))
	assert.Len(t, spec.Mounts, 1)
}

func TestTheDriversFilesComeFromTheSpecThatHasTheGPU(t *testing.T) {
	driver, err := load(t, map[string]string{"nvidia.yaml": cdiSpec, "old.yaml": `{cdiVersion: 0.5.0, kind: nvidia.com/gpu,
  devices: [{name: 0-old, containerEdits: {deviceNodes: [{path: /dev/nvidia7}]}}], containerEdits: {env: [OLD=1]}}`})
	require.NoError(t, err)
	assert.Len(t, driver.Common(gpus[:1]).Mounts, 1)
	assert.Equal(t, []string{"OLD=1"}, driver.Common([]inventory.GPU{{Minor: 7}}).Env)
}

func TestABrokenSpecIsNotTakenForNone(t *testing.T) {
	_, err := load(t, map[string]string{"nvidia.yaml": "broken: ["})
	require.ErrorContains(t, err, "nvidia.yaml")
	driver, err := load(t, map[string]string{"other.yaml": "broken: ["})
	require.NoError(t, err)
	assert.False(t, driver.Found())
}

func TestRemoveDenied(t *testing.T) {
	rule := func(minor int64) specs.LinuxDeviceCgroup {
		return specs.LinuxDeviceCgroup{Allow: true, Type: "c", Major: new(int64(195)), Minor: &minor}
	}
	spec := &specs.Spec{Linux: &specs.Linux{
		Devices: []specs.LinuxDevice{
			{Path: "/dev/nvidia1", Type: "c", Major: 195, Minor: 1},
			{Path: "/dev/renamed", Type: "c", Major: 195, Minor: 0},
			{Path: "/dev/nvidiactl", Type: "c", Major: 195, Minor: 255},
			{Path: "/dev/block", Type: "b", Major: 195, Minor: 0},
		},
		Resources: &specs.LinuxResources{Devices: []specs.LinuxDeviceCgroup{{Access: "rwm"}, rule(0), rule(1), rule(255)}},
	}}
	RemoveDenied(spec, devicefilter.For(inventory.Host{}, gpus[:1], nil))
	assert.Equal(t, []string{"/dev/nvidia1", "/dev/nvidiactl", "/dev/block"}, devicePaths(spec))
	assert.Equal(t, []specs.LinuxDeviceCgroup{{Access: "rwm"}, rule(1), rule(255)}, spec.Linux.Resources.Devices)
}

func TestSetVisibleDevices(t *testing.T) {
	for _, c := range []struct {
		env  []string
		gpus []inventory.GPU
		want []string
	}{
		{[]string{"A=1"}, nil, []string{"A=1"}},
		{[]string{"NVIDIA_VISIBLE_DEVICES=all", "NVIDIA_VISIBLE_DEVICES=0"}, nil, []string{"NVIDIA_VISIBLE_DEVICES=void"}},
		{[]string{"NVIDIA_VISIBLE_DEVICES=all", "A=1"}, gpus[:2], []string{"A=1", "NVIDIA_VISIBLE_DEVICES=GPU-a,GPU-b"}},
	} {
		process := &specs.Process{Env: c.env}
		SetVisibleDevices(process, c.gpus)
		assert.Equal(t, c.want, process.Env)
	}
}
