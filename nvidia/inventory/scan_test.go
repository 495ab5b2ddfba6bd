package inventory

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestFillUUIDsFillsOnlyMissingUUIDs(t *testing.T) {
	migDevice := func(gpuInstance uint32) GPU {
		return GPU{BusID: "b", MIG: MIGDevice{GPUInstance: gpuInstance, Capabilities: [2]DeviceNode{{Minor: 3}}}}
	}
	report := ScanReport{GPUs: []ScannedGPU{
		{UUID: "GPU-replaced", BusID: "a"},
		{UUID: "GPU-b", BusID: "b"},
		{UUID: "MIG-0", BusID: "b", MIG: true},
		{UUID: "MIG-gone", BusID: "b", MIG: true, GPUInstance: 1},
	}}
	gpus := []GPU{{UUID: "GPU-a", BusID: "a"}, {BusID: "b"}, migDevice(0), migDevice(2)}

	var uuids []string
	for _, gpu := range report.FillUUIDs(gpus) {
		uuids = append(uuids, gpu.UUID)
	}
	assert.Equal(t, []string{"GPU-a", "GPU-b", "MIG-0", ""}, uuids)
}
