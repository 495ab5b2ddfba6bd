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
	// Errors is what could not be found out.
	Errors []string `json:"faults,omitempty"`
}

// ScannedGPU is the UUID of a GPU or a slice, and its place.
type ScannedGPU struct {
	UUID  string `json:"uuid"`
	BusID string `json:"busID"`
	// The instances mean something only for a slice.
	MIG             bool   `json:"slice,omitempty"`
	GPUInstance     uint32 `json:"gpuInstance,omitempty"`
	ComputeInstance uint32 `json:"computeInstance,omitempty"`
}

// FillUUIDs fills in the UUIDs that procfs lacks. Which devices there are is for
// procfs alone to say, so an old report can bring none back.
func (r ScanReport) FillUUIDs(gpus []GPU) []GPU {
	named := slices.Clone(gpus)
	for i, gpu := range named {
		for _, known := range r.GPUs {
			if gpu.UUID == "" && known == (ScannedGPU{known.UUID, gpu.BusID, gpu.IsMIG(), gpu.MIG.GPUInstance, gpu.MIG.ComputeInstance}) {
				named[i].UUID = known.UUID
			}
		}
	}
	return named
}
