// Package scan holds what only NVML can tell of the GPUs. The agent finds it out
// and publishes it in a file, so that the shim needs no cgo and waits for no driver.
package scan

import (
	"errors"
	"slices"

	cdispecs "tags.cncf.io/container-device-interface/specs-go"

	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

// ErrUnavailable is a scan of a driver that is installed, but hangs or does not start.
var ErrUnavailable = errors.New("NVML is unavailable")

// Report is the result of one scan.
type Report struct {
	DriverRoot    string     `json:"driverRoot"`
	DriverVersion string     `json:"driverVersion"`
	GPUs          []Identity `json:"gpus"`
	// Spec is as NVIDIA's toolkit would write it, and absent if that failed.
	Spec *cdispecs.Spec `json:"spec,omitempty"`
	// Faults is what could not be found out.
	Faults []string `json:"faults,omitempty"`
}

// Identity is the UUID of a GPU or a slice, and its place.
type Identity struct {
	UUID  string `json:"uuid"`
	BusID string `json:"busID"`
	// The instances mean something only for a slice.
	Slice           bool   `json:"slice,omitempty"`
	GPUInstance     uint32 `json:"gpuInstance,omitempty"`
	ComputeInstance uint32 `json:"computeInstance,omitempty"`
}

// Name fills in the UUIDs that procfs lacks. Which devices there are is for
// procfs alone to say, so an old report can bring none back.
func (r Report) Name(gpus []inventory.GPU) []inventory.GPU {
	named := slices.Clone(gpus)
	for i, gpu := range named {
		for _, known := range r.GPUs {
			if gpu.UUID == "" && known == (Identity{known.UUID, gpu.BusID, gpu.IsSlice(), gpu.Slice.GPUInstance, gpu.Slice.ComputeInstance}) {
				named[i].UUID = known.UUID
			}
		}
	}
	return named
}
