package inventory

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestNameFillsInOnlyWhatProcfsLacks(t *testing.T) {
	slice := func(gi uint32) GPU {
		return GPU{BusID: "b", MIG: MIGDevice{GPUInstance: gi, Capabilities: [2]DeviceNode{{Minor: 3}}}}
	}
	report := ScanReport{GPUs: []ScannedGPU{
		{UUID: "GPU-replaced", BusID: "a"},
		{UUID: "GPU-b", BusID: "b"},
		{UUID: "MIG-0", BusID: "b", MIG: true},
		{UUID: "MIG-gone", BusID: "b", MIG: true, GPUInstance: 1},
	}}
	var uuids []string
	for _, gpu := range report.FillUUIDs([]GPU{{UUID: "GPU-a", BusID: "a"}, {BusID: "b"}, slice(0), slice(2)}) {
		uuids = append(uuids, gpu.UUID)
	}
	assert.Equal(t, []string{"GPU-a", "GPU-b", "MIG-0", ""}, uuids)
}
