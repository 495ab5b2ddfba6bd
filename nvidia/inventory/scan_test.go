package inventory

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestNameFillsInOnlyWhatProcfsLacks(t *testing.T) {
	slice := func(gi uint32) GPU {
		return GPU{BusID: "b", Slice: Slice{GPUInstance: gi, Capabilities: [2]Node{{Minor: 3}}}}
	}
	report := ScanReport{GPUs: []ScannedGPU{
		{UUID: "GPU-replaced", BusID: "a"},
		{UUID: "GPU-b", BusID: "b"},
		{UUID: "MIG-0", BusID: "b", Slice: true},
		{UUID: "MIG-gone", BusID: "b", Slice: true, GPUInstance: 1},
	}}
	var uuids []string
	for _, gpu := range report.Name([]GPU{{UUID: "GPU-a", BusID: "a"}, {BusID: "b"}, slice(0), slice(2)}) {
		uuids = append(uuids, gpu.UUID)
	}
	assert.Equal(t, []string{"GPU-a", "GPU-b", "MIG-0", ""}, uuids)
}
