package scan

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

func TestNameFillsInOnlyWhatProcfsLacks(t *testing.T) {
	slice := func(gi uint32) inventory.GPU {
		return inventory.GPU{BusID: "b", Slice: inventory.Slice{GPUInstance: gi, Capabilities: [2]inventory.Node{{Minor: 3}}}}
	}
	report := Report{GPUs: []Identity{
		{UUID: "GPU-replaced", BusID: "a"},
		{UUID: "GPU-b", BusID: "b"},
		{UUID: "MIG-0", BusID: "b", Slice: true},
		{UUID: "MIG-gone", BusID: "b", Slice: true, GPUInstance: 1},
	}}
	var uuids []string
	for _, gpu := range report.Name([]inventory.GPU{{UUID: "GPU-a", BusID: "a"}, {BusID: "b"}, slice(0), slice(2)}) {
		uuids = append(uuids, gpu.UUID)
	}
	assert.Equal(t, []string{"GPU-a", "GPU-b", "MIG-0", ""}, uuids)
}
