//go:build !cgo

package nvml

import (
	"errors"

	"github.com/gpuguard/gpuguard/nvidia/scan"
)

// Scan needs cgo.
func Scan(string) (scan.Report, error) {
	return scan.Report{}, errors.New("this gpuguard was built without cgo, and cannot load NVML")
}
