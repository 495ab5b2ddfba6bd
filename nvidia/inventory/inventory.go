// Package inventory lists the host's NVIDIA GPUs from the driver's procfs
// files, which needs neither NVML nor cgo.
package inventory

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

const (
	// ProcDir has one directory for each GPU, named by its bus address.
	ProcDir = "/proc/driver/nvidia/gpus"

	// Major is the device major of whole GPUs.
	Major = 195
	// LastGPUMinor leaves out nvidia-modeset and nvidiactl, which all GPUs share.
	LastGPUMinor = 253
)

// GPU is one whole GPU.
type GPU struct {
	// UUID is empty while the driver has not read it from the card.
	UUID  string
	BusID string
	// Minor is the N of /dev/nvidiaN: neither NVML's index nor CUDA's ordinal.
	Minor uint32
}

// DevicePath returns the GPU's device node.
func (g GPU) DevicePath() string { return "/dev/nvidia" + strconv.FormatUint(uint64(g.Minor), 10) }

// IsGPU reports whether a character device is a whole GPU.
func IsGPU(major, minor int64) bool {
	return major == Major && minor >= 0 && minor <= LastGPUMinor
}

// Read lists the GPUs in bus order, which is NVML's. A host with no driver
// has none. A card that cannot be read is left out, and so fails only its own pod.
func Read(dir string) ([]GPU, error) {
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	gpus := make([]GPU, 0, len(entries))
	for _, entry := range entries {
		text, _ := os.ReadFile(filepath.Join(dir, entry.Name(), "information"))
		if gpu, ok := parse(string(text)); ok {
			gpu.BusID = entry.Name()
			gpus = append(gpus, gpu)
		}
	}
	return gpus, nil
}

func parse(information string) (GPU, bool) {
	fields := map[string]string{}
	for line := range strings.Lines(information) {
		key, value, _ := strings.Cut(line, ":")
		fields[key] = strings.TrimSpace(value)
	}
	minor, err := strconv.ParseUint(fields["Device Minor"], 10, 32)
	return GPU{UUID: fields["GPU UUID"], Minor: uint32(minor)}, err == nil && minor <= LastGPUMinor
}
