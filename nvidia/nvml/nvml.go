//go:build cgo

package nvml

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/NVIDIA/go-nvlib/pkg/nvlib/device"
	"github.com/NVIDIA/go-nvml/pkg/nvml"
	"github.com/NVIDIA/nvidia-container-toolkit/pkg/nvcdi"
	cdispecs "tags.cncf.io/container-device-interface/specs-go"

	"github.com/gpuguard/gpuguard/nvidia/inject"
	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

// Scan returns a report on the driver whose files are under root, and on its GPUs.
// A GPU that has failed is omitted, so that only the pods that use it are affected.
func Scan(root string) (inventory.ScanReport, error) {
	path, err := FindLibrary(root)
	if err != nil {
		return inventory.ScanReport{}, err
	}
	library := nvml.New(nvml.WithLibraryPath(path))
	if status := library.Init(); status != nvml.SUCCESS {
		return inventory.ScanReport{}, fmt.Errorf("initialize %s: %w", path, status)
	}
	defer func() { _ = library.Shutdown() }()

	version, versionStatus := library.SystemGetDriverVersion()
	count, countStatus := library.DeviceGetCount()
	if err := firstError(versionStatus, countStatus); err != nil {
		return inventory.ScanReport{}, fmt.Errorf("query %s: %w", path, err)
	}

	report := inventory.ScanReport{DriverRoot: root, DriverVersion: version}
	for index := range count {
		gpus, err := scanGPU(library, index)
		if err != nil {
			report.Errors = append(report.Errors, fmt.Sprintf("GPU %d: %v", index, err))
		}
		report.GPUs = append(report.GPUs, gpus...)
	}
	if err := addCDISpec(library, &report); err != nil {
		report.Errors = append(report.Errors, "generate the CDI spec: "+err.Error())
	}
	return report, nil
}

// firstError returns the first status that is not SUCCESS, or nil.
func firstError(statuses ...nvml.Return) error {
	for _, status := range statuses {
		if status != nvml.SUCCESS {
			return status
		}
	}
	return nil
}

// scanGPU returns the GPU with the given NVML index, followed by its MIG devices.
func scanGPU(library nvml.Interface, index int) ([]inventory.ScannedGPU, error) {
	handle, status := library.DeviceGetHandleByIndex(index)
	if status != nvml.SUCCESS {
		return nil, status
	}
	gpu, err := device.New(library).NewDevice(handle)
	if err != nil {
		return nil, err
	}
	uuid, status := gpu.GetUUID()
	busID, busErr := gpu.GetPCIBusID()
	migEnabled, modeErr := gpu.IsMigEnabled()
	if err := errors.Join(firstError(status), busErr, modeErr); err != nil {
		return nil, err
	}

	scanned := []inventory.ScannedGPU{{UUID: uuid, BusID: busID}}
	if !migEnabled {
		return scanned, nil
	}
	err = gpu.VisitMigDevices(func(_ int, mig device.MigDevice) error {
		uuid, uuidStatus := mig.GetUUID()
		gpuInstance, giStatus := mig.GetGpuInstanceId()
		computeInstance, ciStatus := mig.GetComputeInstanceId()
		if err := firstError(uuidStatus, giStatus, ciStatus); err != nil {
			return err
		}
		scanned = append(scanned, inventory.ScannedGPU{
			UUID:            uuid,
			BusID:           busID,
			MIG:             true,
			GPUInstance:     uint32(gpuInstance),
			ComputeInstance: uint32(computeInstance),
		})
		return nil
	})
	return scanned, err
}

// addCDISpec generates the CDI spec with NVIDIA's toolkit and stores it in the report.
// If it fails for some GPUs, the spec still describes the other GPUs.
func addCDISpec(library nvml.Interface, report *inventory.ScanReport) error {
	// A driver container creates the device nodes in its own /dev.
	devRoot := report.DriverRoot
	if _, err := os.Stat(filepath.Join(devRoot, "dev/nvidiactl")); err != nil {
		devRoot = "/"
	}
	uuidNamer, err := nvcdi.NewDeviceNamer(nvcdi.DeviceNameStrategyUUID)
	if err != nil {
		return err
	}
	toolkit, err := nvcdi.New(
		nvcdi.WithMode(nvcdi.ModeNvml),
		nvcdi.WithNvmlLib(library),
		nvcdi.WithLogger(newQuietLogger()),
		nvcdi.WithDeviceNamers(uuidNamer),
		nvcdi.WithDriverRoot(report.DriverRoot),
		nvcdi.WithDevRoot(devRoot),
		// The nvsandboxutils library crashes with some drivers, and NVML provides the same information.
		nvcdi.WithFeatureFlags(nvcdi.FeatureDisableNvsandboxUtils),
	)
	if err != nil {
		return err
	}

	commonEdits, err := toolkit.GetCommonEdits()
	if err != nil {
		return err
	}
	report.Spec = &cdispecs.Spec{Kind: inject.Kind, ContainerEdits: *commonEdits.ContainerEdits}
	var deviceErrs error
	for _, gpu := range report.GPUs {
		devices, err := toolkit.GetDeviceSpecsByID(gpu.UUID)
		report.Spec.Devices = append(report.Spec.Devices, devices...)
		deviceErrs = errors.Join(deviceErrs, err)
	}
	report.Spec.Version, _ = cdispecs.MinimumRequiredVersion(report.Spec)
	return deviceErrs
}
