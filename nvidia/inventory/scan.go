package inventory

import (
	"errors"
	"slices"

	cdispecs "tags.cncf.io/container-device-interface/specs-go"
)

// This file holds the facts that only NVML knows. The agent publishes them in a file,
// so that the shim needs no cgo and never waits for the driver.

// ErrNVMLUnavailable is a scan of a driver that is installed, but hangs or does not start.
var ErrNVMLUnavailable = errors.New("NVML is unavailable")

// ScanReport is the result of one scan.
type ScanReport struct {
	DriverRoot    string       `json:"driverRoot"`
	DriverVersion string       `json:"driverVersion"`
	GPUs          []ScannedGPU `json:"gpus"`
	// Spec is as NVIDIA's toolkit would write it, and absent if that failed.
	Spec *cdispecs.Spec `json:"spec,omitempty"`
	// Faults is what could not be found out.
	Faults []string `json:"faults,omitempty"`
}

// ScannedGPU is the UUID of a GPU or a slice, and its place.
type ScannedGPU struct {
	UUID  string `json:"uuid"`
	BusID string `json:"busID"`
	// The instances mean something only for a slice.
	Slice           bool   `json:"slice,omitempty"`
	GPUInstance     uint32 `json:"gpuInstance,omitempty"`
	ComputeInstance uint32 `json:"computeInstance,omitempty"`
}

// Name fills in the UUIDs that procfs lacks. Which devices there are is for
// procfs alone to say, so an old report can bring none back.
func (r ScanReport) Name(gpus []GPU) []GPU {
	named := slices.Clone(gpus)
	for i, gpu := range named {
		for _, known := range r.GPUs {
			if gpu.UUID == "" && known == (ScannedGPU{known.UUID, gpu.BusID, gpu.IsSlice(), gpu.Slice.GPUInstance, gpu.Slice.ComputeInstance}) {
				named[i].UUID = known.UUID
			}
		}
	}
	return named
}
