package inventory

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestReadHost(t *testing.T) {
	const procDevices = `Character devices:
234 nvidia-caps-imex-channels
511 nvidia-caps

Block devices:
  7 nvidia-caps
`
	dir := t.TempDir()
	for name, text := range map[string]string{
		"devices":                               procDevices,
		"params":                                "ImexChannelCount: 16\n",
		"gpus/0000:17:00.0/information":         "GPU UUID: \t GPU-????????-????\nDevice Minor: \t 1\n",
		"capabilities/gpu1/mig/gi10/access":     "DeviceFileMinor: 228\n",
		"capabilities/gpu1/mig/gi10/ci0/access": "DeviceFileMinor: 229\n",
		"capabilities/gpu1/mig/gi2/access":      "DeviceFileMinor: 156\n",
		"capabilities/gpu1/mig/gi2/ci1/access":  "DeviceFileMinor: 158\n",
		"mig-minors":                            "config 1\ngpu0/gi0/access 3\ngpu1/gi0/access 138\ngpu10/gi0/access 1353\n",
		"sys-minors":                            "fabric-imex-mgmt 4323\n",
		// This GPU instance has no compute instance yet.
		"capabilities/gpu1/mig/gi3/access": "DeviceFileMinor: 165\n",
	} {
		require.NoError(t, os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o755))
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
	}
	for name, target := range map[string]string{
		"226:0":   "0000:03:00.0/drm/card0",
		"226:129": "0000:17:00.0/drm/renderD129",
		"1:3":     "mem/null",
	} {
		require.NoError(t, os.Symlink("../../devices/pci0000:00/"+target, filepath.Join(dir, name)))
	}
	host, err := Sources{GPUDir: dir + "/gpus", Devices: dir + "/devices", CharDir: dir, CapsDir: dir}.ReadHost()
	require.NoError(t, err)

	parent := GPU{BusID: "0000:17:00.0", Minor: 1}
	migDevice := func(gi, ci, giMinor, ciMinor uint32) GPU {
		return GPU{BusID: parent.BusID, Minor: 1, MIG: MIGDevice{
			GPUInstance:     gi,
			ComputeInstance: ci,
			Capabilities:    [2]DeviceNode{CapabilityNode(511, giMinor), CapabilityNode(511, ciMinor)},
		}}
	}
	otherCard := DeviceNode{Path: "/dev/dri/card0", Major: DRMMajor, Minor: 0}
	render := DeviceNode{Path: "/dev/dri/renderD129", Major: DRMMajor, Minor: 129}
	assert.Equal(t, Host{
		GPUs:         []GPU{parent, migDevice(2, 1, 156, 158), migDevice(10, 0, 228, 229)},
		CapsMajor:    511,
		ChannelMajor: 234,
		Channels:     16,
		Capabilities: []uint32{1, 138, 4323},
		DRM: []DRMNode{
			{DeviceNode: otherCard, BusID: "0000:03:00.0"},
			{DeviceNode: render, BusID: parent.BusID},
		},
	}, host)
	assert.Equal(t, host.GPUs[1:], Usable(host.GPUs))
	assert.Equal(t, []DeviceNode{render}, host.DRMNodesOf(parent))
	_, err = host.Channel(16)
	require.ErrorContains(t, err, "has 16 IMEX channels")
}
