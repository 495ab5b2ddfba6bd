package node

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

// The driver has capabilities for 15 GPU instances of 8 compute instances on each of 32 GPUs.
const gpuInstances, computeInstances, tableGPUs = 15, 8, 32

// instanceMinor is that of a GPU instance; those of its compute instances follow.
func instanceMinor(gpuMinor, gi uint32) uint32 {
	return 3 + (gpuMinor*gpuInstances+gi)*(1+computeInstances)
}

func migMinors() string {
	var text strings.Builder
	text.WriteString("config 1\nmonitor 2\n")
	for gpu := range uint32(tableGPUs) {
		for gi := range uint32(gpuInstances) {
			minor := instanceMinor(gpu, gi)
			fmt.Fprintf(&text, "gpu%d/gi%d/access %d\n", gpu, gi, minor)
			for ci := range uint32(computeInstances) {
				fmt.Fprintf(&text, "gpu%d/gi%d/ci%d/access %d\n", gpu, gi, ci, minor+1+ci)
			}
		}
	}
	return text.String()
}

// MIGDevice cuts a GPU into MIG slices for the length of the test, one for each
// GPU instance from 1 to 7 that is named.
func MIGDevice(t *testing.T, gpu inventory.GPU, instances ...uint32) (made []inventory.GPU) {
	t.Helper()
	for _, gi := range instances {
		minor := instanceMinor(gpu.Minor, gi)
		slice := inventory.GPU{UUID: fmt.Sprintf("MIG-%.32s%04d", gpu.UUID[4:], gi), BusID: gpu.BusID, Minor: gpu.Minor, MIG: inventory.MIGDevice{
			GPUInstance:  gi,
			Capabilities: [2]inventory.DeviceNode{inventory.CapabilityNode(capsMajor, minor), inventory.CapabilityNode(capsMajor, minor+1)},
		}}
		dir := fmt.Sprintf("%s/capabilities/gpu%d/mig/gi%d", driverProcDir, gpu.Minor, gi)
		const access = "DeviceFileMinor: %d\nDeviceFileMode: 292\nDeviceFileModify: 1\n"
		require.NoError(t, errors.Join(
			makeDeviceNodes(slice.MIG.Capabilities[:]...),
			WriteFile(dir+"/access", fmt.Sprintf(access, minor)),
			WriteFile(dir+"/ci0/access", fmt.Sprintf(access, minor+1)),
		))
		undo(t, func(context.Context) error {
			return errors.Join(os.RemoveAll(dir), os.Remove(slice.MIG.Capabilities[0].Path), os.Remove(slice.MIG.Capabilities[1].Path))
		})
		made = append(made, slice)
	}
	return made
}
