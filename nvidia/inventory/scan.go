package inventory

import (
	"errors"
	"slices"

	cdispecs "tags.cncf.io/container-device-interface/specs-go"
)

// ErrNVMLUnavailable means that a driver is installed, but NVML hangs or fails to initialize.
var ErrNVMLUnavailable = errors.New("NVML is unavailable")

// ScanReport is the result of one scan, and holds the information that only NVML provides.
// The agent publishes it in a file, so that the shim needs no cgo and never blocks in the driver.
type ScanReport struct {
	DriverRoot    string       `json:"driverRoot"`
	DriverVersion string       `json:"driverVersion"`
	GPUs          []ScannedGPU `json:"gpus"`
	// Spec is the CDI spec that NVIDIA's toolkit would write, or nil if it could not be generated.
	Spec *cdispecs.Spec `json:"spec,omitempty"`
	// Errors describes the parts of the scan that failed.
	Errors []string `json:"faults,omitempty"`
}

// ScannedGPU holds the UUID and the location of a whole GPU or a MIG device.
type ScannedGPU struct {
	UUID  string `json:"uuid"`
	BusID string `json:"busID"`
	// MIG is true for a MIG device. GPUInstance and ComputeInstance are only set in that case.
	MIG             bool   `json:"slice,omitempty"`
	GPUInstance     uint32 `json:"gpuInstance,omitempty"`
	ComputeInstance uint32 `json:"computeInstance,omitempty"`
}

// hasSameLocation reports whether gpu has the same bus address and MIG instances.
func (s ScannedGPU) hasSameLocation(gpu GPU) bool {
	return s.BusID == gpu.BusID &&
		s.MIG == gpu.IsMIG() &&
		s.GPUInstance == gpu.MIG.GPUInstance &&
		s.ComputeInstance == gpu.MIG.ComputeInstance
}

// FillUUIDs returns a copy of gpus in which missing UUIDs are filled in from the report. Only
// procfs decides which devices exist, so an old report cannot add a device that was removed.
func (r ScanReport) FillUUIDs(gpus []GPU) []GPU {
	filled := slices.Clone(gpus)
	for i, gpu := range gpus {
		if gpu.UUID != "" {
			continue
		}
		for _, scanned := range r.GPUs {
			if scanned.hasSameLocation(gpu) {
				filled[i].UUID = scanned.UUID
			}
		}
	}
	return filled
}
