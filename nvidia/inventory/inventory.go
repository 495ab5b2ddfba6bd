// Package inventory lists the host's NVIDIA GPUs from the driver's procfs
// files. It needs neither NVML nor cgo.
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
	// LastGPUMinor is the highest minor that a GPU can have. The next two minors belong
	// to nvidia-modeset and nvidiactl, which all GPUs share.
	LastGPUMinor = 253
)

// GPU is a whole GPU, or a MIG device on a GPU.
type GPU struct {
	// UUID is empty if only NVML can provide it: for a MIG device, and for a GPU whose
	// UUID the driver has not yet read from the card.
	UUID  string
	BusID string
	// Minor is the N of /dev/nvidiaN. It is not the NVML index or the CUDA ordinal.
	Minor uint32
	// MIG is zero for a whole GPU. A MIG device has the BusID and Minor of its parent GPU.
	MIG MIGDevice
}

// DeviceNode is a character device. Path is where the driver's libraries expect it.
type DeviceNode struct {
	Path         string
	Major, Minor uint32
}

// IsMIG reports whether g is a MIG device.
func (g GPU) IsMIG() bool { return g.MIG != MIGDevice{} }

// Nodes returns the device nodes that a process must open to use the GPU.
func (g GPU) Nodes() []DeviceNode {
	nodes := []DeviceNode{{Path: g.DevicePath(), Major: Major, Minor: g.Minor}}
	if g.IsMIG() {
		nodes = append(nodes, g.MIG.Capabilities[:]...)
	}
	return nodes
}

// DevicePath returns the path of the GPU's /dev/nvidiaN node.
func (g GPU) DevicePath() string { return "/dev/nvidia" + strconv.FormatUint(uint64(g.Minor), 10) }

// BusIDs returns the bus addresses of the cards that the GPUs are on, without duplicates.
func BusIDs(gpus []GPU) []string {
	var ids []string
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

// ReadGPUs lists the whole GPUs in PCI bus order, which is also the order of NVML's indexes.
// A host without the driver has no GPUs. A card that cannot be read is skipped, so that only
// the pod that uses it fails. A card that the driver is configured to exclude is also skipped,
// because NVML does not count it.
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
		minor, ok := parseUint32(information["Device Minor"])
		if !ok || minor > LastGPUMinor || information["GPU Excluded"] == "Yes" {
			continue
		}
		gpus = append(gpus, GPU{UUID: parseUUID(information["GPU UUID"]), BusID: entry.Name(), Minor: minor})
	}
	return gpus, nil
}

// parseUUID returns "" for an unknown UUID, which older drivers print as question marks.
func parseUUID(text string) string {
	if strings.Contains(text, "?") {
		return ""
	}
	return text
}

// readFields reads a procfs file of "key: value" lines. It returns an empty map
// if the file cannot be read.
func readFields(path string) map[string]string {
	text, _ := os.ReadFile(path)
	fields := map[string]string{}
	for line := range strings.Lines(string(text)) {
		key, value, _ := strings.Cut(line, ":")
		fields[key] = strings.TrimSpace(value)
	}
	return fields
}

func parseUint32(text string) (uint32, bool) {
	value, err := strconv.ParseUint(text, 10, 32)
	return uint32(value), err == nil
}
