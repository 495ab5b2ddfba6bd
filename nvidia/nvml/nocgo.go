//go:build !cgo

package nvml

import "github.com/gpuguard/gpuguard/nvidia/inventory"

// Scan needs cgo. Its lack is no error, which would have pods wait for the driver.
func Scan(root string) (inventory.ScanReport, error) {
	return inventory.ScanReport{DriverRoot: root, Errors: []string{"this gpuguard was built without cgo, and cannot load NVML"}}, nil
}
