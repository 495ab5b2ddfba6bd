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

// The size of the driver's table of MIG capabilities, which does not depend on the GPUs that are installed.
const (
	tableGPUs = 32
	// gpuInstances is the number of GPU instances per GPU.
	gpuInstances = 15
	// computeInstances is the number of compute instances per GPU instance.
	computeInstances = 8
	// firstInstanceMinor follows the minor numbers of [MIGConfig] and [MIGMonitor].
	firstInstanceMinor = 3
)

// instanceMinor returns the minor number of the capability device of GPU instance gi.
// The devices of its compute instances have the numbers that follow.
func instanceMinor(gpuMinor, gi uint32) uint32 {
	return firstInstanceMinor + (gpuMinor*gpuInstances+gi)*(1+computeInstances)
}

// migMinors returns the content of the driver's mig-minors file, which lists the minor number of every capability.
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

// CreateMIGDevices creates a MIG device on the GPU for each of the given GPU instance IDs, which must be from 1 to 7.
// The devices are removed when the test ends.
func CreateMIGDevices(t *testing.T, gpu inventory.GPU, instances ...uint32) (devices []inventory.GPU) {
	t.Helper()
	const accessFormat = "DeviceFileMinor: %d\nDeviceFileMode: 292\nDeviceFileModify: 1\n"
	for _, gi := range instances {
		minor := instanceMinor(gpu.Minor, gi)
		gpuInstance := inventory.CapabilityNode(capsMajor, minor)
		computeInstance := inventory.CapabilityNode(capsMajor, minor+1)
		dir := fmt.Sprintf("%s/capabilities/gpu%d/mig/gi%d", driverProcDir, gpu.Minor, gi)

		require.NoError(t, makeDeviceNodes(gpuInstance, computeInstance))
		require.NoError(t, WriteFile(dir+"/access", fmt.Sprintf(accessFormat, minor)))
		require.NoError(t, WriteFile(dir+"/ci0/access", fmt.Sprintf(accessFormat, minor+1)))
		undo(t, func(context.Context) error {
			return errors.Join(os.RemoveAll(dir), os.Remove(gpuInstance.Path), os.Remove(computeInstance.Path))
		})

		devices = append(devices, inventory.GPU{
			// The UUID is the GPU's UUID with the prefix "MIG-", and with the instance ID as its last four digits.
			UUID:  fmt.Sprintf("MIG-%.32s%04d", gpu.UUID[len("GPU-"):], gi),
			BusID: gpu.BusID,
			Minor: gpu.Minor,
			MIG: inventory.MIGDevice{
				GPUInstance:  gi,
				Capabilities: [2]inventory.DeviceNode{gpuInstance, computeInstance},
			},
		})
	}
	return devices
}
