package inventory

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

const (
	// DRMMajor is the device major of the nodes in /dev/dri. The graphics drivers of all vendors share it.
	DRMMajor = 226

	// defaultChannelCount is the driver's default for its ImexChannelCount parameter.
	defaultChannelCount = 2048
)

// Host lists all devices of a host that give access to a GPU or to GPU memory.
type Host struct {
	// GPUs is in PCI bus order. Each whole GPU is followed by its MIG devices.
	GPUs []GPU
	// CapsMajor is the dynamically assigned major of the capability devices, or 0 if the driver has none.
	CapsMajor uint32
	// ChannelMajor is the dynamically assigned major of the IMEX channels, or 0 if the driver has none.
	ChannelMajor uint32
	// Capabilities lists every minor that a capability device can have on this host, whether it
	// belongs to a GPU or to the whole system. It is nil if the driver's tables were not read.
	Capabilities []uint32
	// Channels is the number of IMEX channels that the driver provides.
	Channels uint32
	// DRM lists the DRM nodes of all vendors. It is empty on a host without an NVIDIA GPU.
	DRM []DRMNode
}

// DRMNode is a card or render node in /dev/dri.
type DRMNode struct {
	DeviceNode

	// BusID is the bus address of the device that the node belongs to.
	BusID string
}

// Sources holds the paths of the procfs and sysfs files that describe a [Host].
type Sources struct {
	// GPUDir is normally [ProcDir]. The driver's other files are read from its parent directory.
	GPUDir string
	// Devices is normally /proc/devices.
	Devices string
	// CharDir is normally /sys/dev/char.
	CharDir string
	// CapsDir is normally [CapsDir]. Leave it empty to skip the capability tables, which have thousands of lines.
	CapsDir string
}

// SystemSources returns the sources of the running kernel, without the capability tables.
func SystemSources() Sources {
	return Sources{GPUDir: ProcDir, Devices: "/proc/devices", CharDir: "/sys/dev/char"}
}

// ReadHost reads the host's current devices.
func (s Sources) ReadHost() (Host, error) {
	wholeGPUs, err := ReadGPUs(s.GPUDir)
	if err != nil {
		return Host{}, err
	}
	if len(wholeGPUs) == 0 {
		return Host{}, nil
	}

	procDevices, err := os.ReadFile(s.Devices)
	if err != nil {
		return Host{}, err
	}
	host := Host{
		CapsMajor:    parseCharMajor(string(procDevices), "nvidia-caps"),
		ChannelMajor: parseCharMajor(string(procDevices), "nvidia-caps-imex-channels"),
	}

	driverDir := filepath.Dir(s.GPUDir)
	for _, gpu := range wholeGPUs {
		host.GPUs = append(host.GPUs, gpu)
		host.GPUs = append(host.GPUs, readMIGDevices(driverDir, gpu, host.CapsMajor)...)
	}
	if s.CapsDir != "" {
		host.Capabilities = readCapabilities(s.CapsDir, wholeGPUs)
	}
	if host.ChannelMajor != 0 {
		host.Channels = readChannelCount(driverDir)
	}
	host.DRM, err = readDRMNodes(s.CharDir)
	return host, err
}

// parseCharMajor returns the major of a character device driver from the content
// of /proc/devices, or 0 if the driver is not listed.
func parseCharMajor(procDevices, driver string) uint32 {
	charDevices, _, _ := strings.Cut(procDevices, "Block devices:")
	for line := range strings.Lines(charDevices) {
		digits, name, _ := strings.Cut(strings.TrimSpace(line), " ")
		if name == driver {
			major, _ := parseUint32(digits)
			return major
		}
	}
	return 0
}

func readChannelCount(driverDir string) uint32 {
	params := readFields(filepath.Join(driverDir, "params"))
	if count, ok := parseUint32(params["ImexChannelCount"]); ok {
		return count
	}
	return defaultChannelCount
}

// readDRMNodes lists the DRM nodes in /sys/dev/char. Each node has a symlink there,
// named "226:<minor>", that points to ".../<bus ID>/drm/<node name>". If the directory
// can be read only in part, it returns the nodes found so far together with the error.
func readDRMNodes(charDir string) ([]DRMNode, error) {
	entries, readDirErr := os.ReadDir(charDir)
	prefix := fmt.Sprintf("%d:", DRMMajor)
	var nodes []DRMNode
	for _, entry := range entries {
		digits, isDRM := strings.CutPrefix(entry.Name(), prefix)
		if !isDRM {
			continue
		}
		target, err := os.Readlink(filepath.Join(charDir, entry.Name()))
		if err != nil {
			// The device was just removed. Skipping it is safe, because the fence denies unlisted DRM nodes.
			continue
		}
		minor, _ := parseUint32(digits)
		deviceDir := filepath.Dir(filepath.Dir(target))
		nodes = append(nodes, DRMNode{
			DeviceNode: DeviceNode{Path: "/dev/dri/" + filepath.Base(target), Major: DRMMajor, Minor: minor},
			BusID:      filepath.Base(deviceDir),
		})
	}
	return nodes, readDirErr
}

// Channel returns the device node of an IMEX channel. GPUs on different hosts share
// memory through these channels.
func (h Host) Channel(id uint32) (DeviceNode, error) {
	if id >= h.Channels {
		return DeviceNode{}, fmt.Errorf("IMEX channel %d does not exist: the driver has %d IMEX channels", id, h.Channels)
	}
	path := fmt.Sprintf("/dev/nvidia-caps-imex-channels/channel%d", id)
	return DeviceNode{Path: path, Major: h.ChannelMajor, Minor: id}, nil
}

// DRMNodesOf returns the DRM nodes of the given GPUs.
func (h Host) DRMNodesOf(gpus ...GPU) []DeviceNode {
	var nodes []DeviceNode
	for _, drm := range h.DRM {
		if slices.ContainsFunc(gpus, func(gpu GPU) bool { return gpu.BusID == drm.BusID }) {
			nodes = append(nodes, drm.DeviceNode)
		}
	}
	return nodes
}
