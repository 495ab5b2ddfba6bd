//go:build !cgo

package nvml

import "github.com/gpuguard/gpuguard/nvidia/scan"

// Scan needs cgo. Its lack is no error, which would have pods wait for the driver.
func Scan(root string) (scan.Report, error) {
	return scan.Report{DriverRoot: root, Faults: []string{"this gpuguard was built without cgo, and cannot load NVML"}}, nil
}
