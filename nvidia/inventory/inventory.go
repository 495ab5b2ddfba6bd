// Package inventory lists the host's NVIDIA GPUs from the driver's procfs
// files, which needs neither NVML nor cgo.
package inventory

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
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

// GPU is a whole GPU, or a MIG slice of one.
type GPU struct {
	// UUID is empty where only NVML knows it: for a slice, and while the driver
	// has not read it from the card.
	UUID  string
	BusID string
	// Minor is the N of /dev/nvidiaN: neither NVML's index nor CUDA's ordinal.
	Minor uint32
	// MIG is zero for a whole GPU. A slice has its parent's BusID and Minor.
	MIG MIGDevice
}

// DeviceNode is a character device, under the name that the driver's libraries expect.
type DeviceNode struct {
	Path         string
	Major, Minor uint32
}

// IsMIG reports whether this is a MIG slice.
func (g GPU) IsMIG() bool { return g.MIG != MIGDevice{} }

// Nodes returns the devices that a process must open to compute on the GPU.
func (g GPU) Nodes() []DeviceNode {
	nodes := []DeviceNode{{Path: g.DevicePath(), Major: Major, Minor: g.Minor}}
	if g.IsMIG() {
		nodes = append(nodes, g.MIG.Capabilities[:]...)
	}
	return nodes
}

// DevicePath returns the GPU's device node.
func (g GPU) DevicePath() string { return "/dev/nvidia" + strconv.FormatUint(uint64(g.Minor), 10) }

// BusIDs returns the addresses of the cards that the GPUs are on.
func BusIDs(gpus []GPU) (ids []string) {
	for _, gpu := range gpus {
		if !slices.Contains(ids, gpu.BusID) {
			ids = append(ids, gpu.BusID)
		}
	}
	return ids
}

// IsGPU reports whether a character device is a whole GPU.
func IsGPU(major, minor int64) bool {
	return major == Major && minor >= 0 && minor <= LastGPUMinor
}

// ReadGPUs lists the whole GPUs in bus order, which is NVML's. A host with no driver
// has none. A card that cannot be read is left out, and so fails only its own pod.
// So is one that the driver is told to exclude, which NVML does not count.
func ReadGPUs(dir string) ([]GPU, error) {
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	gpus := make([]GPU, 0, len(entries))
	for _, entry := range entries {
		information := readFields(filepath.Join(dir, entry.Name(), "information"))
		if minor, ok := number(information["Device Minor"]); ok && minor <= LastGPUMinor && information["GPU Excluded"] != "Yes" {
			gpus = append(gpus, GPU{UUID: uuidIn(information), BusID: entry.Name(), Minor: minor})
		}
	}
	return gpus, nil
}

// uuidIn takes the question marks of older drivers for no UUID.
func uuidIn(information map[string]string) string {
	if uuid := information["GPU UUID"]; !strings.Contains(uuid, "?") {
		return uuid
	}
	return ""
}

// readFields reads one of the driver's files of "key: value" lines, which is
// empty if it cannot be read.
func readFields(path string) map[string]string {
	text, _ := os.ReadFile(path)
	fields := map[string]string{}
	for line := range strings.Lines(string(text)) {
		key, value, _ := strings.Cut(line, ":")
		fields[key] = strings.TrimSpace(value)
	}
	return fields
}

func number(text string) (uint32, bool) {
	value, err := strconv.ParseUint(text, 10, 32)
	return uint32(value), err == nil
}
