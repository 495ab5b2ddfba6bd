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
	"github.com/sirupsen/logrus"
	cdispecs "tags.cncf.io/container-device-interface/specs-go"

	"github.com/gpuguard/gpuguard/nvidia/inject"
	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

// Scan describes the driver whose files are under root. A GPU that has failed
// is left out, and costs only its own pods.
func Scan(root string) (inventory.ScanReport, error) {
	path, err := FindLibrary(root)
	if err != nil {
		return inventory.ScanReport{}, err
	}
	library := nvml.New(nvml.WithLibraryPath(path))
	if status := library.Init(); status != nvml.SUCCESS {
		return inventory.ScanReport{}, fmt.Errorf("start %s: %w", path, status)
	}
	defer func() { _ = library.Shutdown() }()

	version, versionStatus := library.SystemGetDriverVersion()
	count, countStatus := library.DeviceGetCount()
	if err := failure(versionStatus, countStatus); err != nil {
		return inventory.ScanReport{}, fmt.Errorf("ask %s: %w", path, err)
	}
	report := inventory.ScanReport{DriverRoot: root, DriverVersion: version}
	for index := range count {
		found, err := identify(library, index)
		if err != nil {
			report.Errors = append(report.Errors, fmt.Sprintf("GPU %d: %v", index, err))
		}
		report.GPUs = append(report.GPUs, found...)
	}
	if err := describe(library, &report); err != nil {
		report.Errors = append(report.Errors, "the driver's files: "+err.Error())
	}
	return report, nil
}

func failure(statuses ...nvml.Return) error {
	for _, status := range statuses {
		if status != nvml.SUCCESS {
			return status
		}
	}
	return nil
}

// identify returns a GPU and its slices.
func identify(library nvml.Interface, index int) ([]inventory.ScannedGPU, error) {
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
	sliced, modeErr := gpu.IsMigEnabled()
	if err := errors.Join(failure(status), busErr, modeErr); err != nil {
		return nil, err
	}
	found := []inventory.ScannedGPU{{UUID: uuid, BusID: busID}}
	if !sliced {
		return found, nil
	}
	err = gpu.VisitMigDevices(func(_ int, slice device.MigDevice) error {
		uuid, uuidStatus := slice.GetUUID()
		gi, giStatus := slice.GetGpuInstanceId()
		ci, ciStatus := slice.GetComputeInstanceId()
		if err := failure(uuidStatus, giStatus, ciStatus); err != nil {
			return err
		}
		found = append(found, inventory.ScannedGPU{UUID: uuid, BusID: busID, MIG: true, GPUInstance: uint32(gi), ComputeInstance: uint32(ci)})
		return nil
	})
	return found, err
}

// describe adds the CDI spec.
func describe(library nvml.Interface, report *inventory.ScanReport) error {
	// A driver container makes the nodes in its own /dev.
	devRoot := report.DriverRoot
	if _, err := os.Stat(filepath.Join(devRoot, "dev/nvidiactl")); err != nil {
		devRoot = "/"
	}
	// It warns of each optional file that it does not find.
	quiet := logrus.New()
	quiet.SetLevel(logrus.ErrorLevel)
	byUUID, err := nvcdi.NewDeviceNamer(nvcdi.DeviceNameStrategyUUID)
	if err != nil {
		return err
	}
	toolkit, err := nvcdi.New(
		nvcdi.WithMode(nvcdi.ModeNvml), nvcdi.WithNvmlLib(library), nvcdi.WithLogger(quiet), nvcdi.WithDeviceNamers(byUUID),
		nvcdi.WithDriverRoot(report.DriverRoot), nvcdi.WithDevRoot(devRoot),
		// That library crashes under some drivers, and NVML tells the same.
		nvcdi.WithFeatureFlags(nvcdi.FeatureDisableNvsandboxUtils),
	)
	if err != nil {
		return err
	}
	common, err := toolkit.GetCommonEdits()
	if err != nil {
		return err
	}
	report.Spec = &cdispecs.Spec{Kind: inject.Kind, ContainerEdits: *common.ContainerEdits}
	for _, gpu := range report.GPUs {
		devices, deviceErr := toolkit.GetDeviceSpecsByID(gpu.UUID)
		report.Spec.Devices, err = append(report.Spec.Devices, devices...), errors.Join(err, deviceErr)
	}
	report.Spec.Version, _ = cdispecs.MinimumRequiredVersion(report.Spec)
	return err
}
