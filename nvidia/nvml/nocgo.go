//go:build !cgo

package nvml

import "github.com/gpuguard/gpuguard/nvidia/inventory"

// Scan returns a report with no GPUs, because NVML cannot be loaded without cgo. It puts
// the reason in the report and returns no error, because an error would make pods wait for the driver.
func Scan(root string) (inventory.ScanReport, error) {
	return inventory.ScanReport{
		DriverRoot: root,
		Errors:     []string{"this gpuguard was built without cgo, and cannot load NVML"},
	}, nil
}
