package node

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strconv"

	cdi "tags.cncf.io/container-device-interface/specs-go"

	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

// GPUs are the simulated GPUs: device nodes with no driver behind them, on
// which the kernel's access checks work as on real ones. As on real machines,
// the minors are not in bus order.
var GPUs = []inventory.GPU{
	{UUID: "GPU-aaaaaaaa-0000-4000-8000-000000000000", BusID: "0000:17:00.0", Minor: 2},
	{UUID: "GPU-bbbbbbbb-0000-4000-8000-000000000000", BusID: "0000:31:00.0", Minor: 3},
	{UUID: "GPU-cccccccc-0000-4000-8000-000000000000", BusID: "0000:b1:00.0", Minor: 0},
	{UUID: "GPU-dddddddd-0000-4000-8000-000000000000", BusID: "0000:ca:00.0", Minor: 1},
}

const (
	// CDISpec describes the simulated GPUs.
	CDISpec = "/etc/cdi/nvidia.json"
	// DriverLibrary is where the spec mounts the simulated driver's one file.
	DriverLibrary = "/usr/lib/libcuda.so.1"
)

// Minors returns the sorted minors of the GPUs with the given UUIDs.
func Minors(uuids ...string) (minors []int) {
	for _, gpu := range GPUs {
		if slices.Contains(uuids, gpu.UUID) {
			minors = append(minors, int(gpu.Minor))
		}
	}
	slices.Sort(minors)
	return minors
}

func simulateGPUs(context.Context) error {
	const library = workDir + "/driver/libcuda.so.1"
	spec := cdi.Spec{Version: "0.5.0", Kind: "nvidia.com/gpu", ContainerEdits: cdi.ContainerEdits{
		Env:         []string{"NVIDIA_VISIBLE_DEVICES=void"},
		DeviceNodes: []*cdi.DeviceNode{{Path: "/dev/nvidiactl"}},
		Mounts:      []*cdi.Mount{{HostPath: library, ContainerPath: DriverLibrary, Options: []string{"ro", "bind"}}},
		// A real driver's files show in every procfs. runc runs this in the root filesystem.
		Hooks: []*cdi.Hook{{HookName: "createContainer", Path: "/bin/mount", Args: []string{"mount", "--no-mtab", "--bind", "/proc/driver", "proc/driver"}}},
	}}
	err := errors.Join(WriteFile(library, "simulated driver\n"), makeCharDevice("/dev/nvidiactl", inventory.Major, 255))
	all := cdi.Device{Name: "all"}
	for index, gpu := range GPUs {
		information := fmt.Sprintf("Model: \t\t Simulated GPU\nGPU UUID: \t %s\nBus Location: \t %s\nDevice Minor: \t %d\nGPU Excluded:\t No\n", gpu.UUID, gpu.BusID, gpu.Minor)
		err = errors.Join(err,
			WriteFile(filepath.Join(inventory.ProcDir, gpu.BusID, "information"), information),
			makeCharDevice(gpu.DevicePath(), inventory.Major, gpu.Minor),
		)
		nodes := []*cdi.DeviceNode{{Path: gpu.DevicePath()}}
		spec.Devices = append(spec.Devices, cdi.Device{Name: strconv.Itoa(index), ContainerEdits: cdi.ContainerEdits{DeviceNodes: nodes}})
		all.ContainerEdits.DeviceNodes = append(all.ContainerEdits.DeviceNodes, nodes...)
	}
	spec.Devices = append(spec.Devices, all)
	text, marshalErr := json.Marshal(spec)
	return errors.Join(err, marshalErr, WriteFile(CDISpec, string(text)))
}
