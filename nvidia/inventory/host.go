package inventory

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

const (
	// DRMMajor is shared by the graphics drivers of all vendors.
	DRMMajor = 226

	// defaultChannels is the driver's default for ImexChannelCount.
	defaultChannels = 2048
)

// Host is all of a host's devices that lead to a GPU or to its memory.
type Host struct {
	// GPUs is in bus order, each whole GPU followed by its slices.
	GPUs []GPU
	// CapsMajor and ChannelMajor are dynamic, and 0 where the driver has none.
	CapsMajor, ChannelMajor uint32
	// Capabilities are the minors that the GPUs and the node itself can have
	// capabilities under, if those have been read.
	Capabilities []uint32
	// Channels is how many IMEX channels the driver offers.
	Channels uint32
	// DRM has the nodes of every vendor, on a host with an NVIDIA GPU.
	DRM []DRMNode
}

// DRMNode is a card or render node.
type DRMNode struct {
	DeviceNode

	// BusID is that of the device it belongs to.
	BusID string
}

// Sources are the kernel's files that describe a [Host].
type Sources struct {
	// GPUDir is [ProcDir]; its parent has the driver's other files.
	GPUDir string
	// Devices is /proc/devices, and CharDir is /sys/dev/char.
	Devices, CharDir string
	// CapsDir is [CapsDir], or empty to leave its thousands of lines unread.
	CapsDir string
}

// System returns the sources of the running kernel.
func System() Sources {
	return Sources{GPUDir: ProcDir, Devices: "/proc/devices", CharDir: "/sys/dev/char"}
}

// ReadHost reads the host's devices as they are now.
func (s Sources) ReadHost() (Host, error) {
	whole, err := ReadGPUs(s.GPUDir)
	if err != nil || len(whole) == 0 {
		return Host{}, err
	}
	majors, err := os.ReadFile(s.Devices)
	if err != nil {
		return Host{}, err
	}
	host := Host{CapsMajor: charMajor(string(majors), "nvidia-caps"), ChannelMajor: charMajor(string(majors), "nvidia-caps-imex-channels")}
	driverDir := filepath.Dir(s.GPUDir)
	for _, gpu := range whole {
		host.GPUs = append(append(host.GPUs, gpu), readSlices(driverDir, gpu, host.CapsMajor)...)
	}
	if s.CapsDir != "" {
		host.Capabilities = readCapabilities(s.CapsDir, whole)
	}
	if host.ChannelMajor != 0 {
		var known bool
		if host.Channels, known = number(readFields(filepath.Join(driverDir, "params"))["ImexChannelCount"]); !known {
			host.Channels = defaultChannels
		}
	}
	host.DRM, err = readDRM(s.CharDir)
	return host, err
}

func charMajor(listing, driver string) uint32 {
	characterDevices, _, _ := strings.Cut(listing, "Block devices:")
	for line := range strings.Lines(characterDevices) {
		if digits, name, _ := strings.Cut(strings.TrimSpace(line), " "); name == driver {
			major, _ := number(digits)
			return major
		}
	}
	return 0
}

// readDRM follows the links "226:N" to ".../<bus ID>/drm/<name>".
func readDRM(charDir string) (nodes []DRMNode, err error) {
	entries, err := os.ReadDir(charDir)
	prefix := fmt.Sprint(DRMMajor, ":")
	for _, entry := range entries {
		digits, isDRM := strings.CutPrefix(entry.Name(), prefix)
		if !isDRM {
			continue
		}
		// One that has just gone stays denied.
		if target, err := os.Readlink(filepath.Join(charDir, entry.Name())); err == nil {
			minor, _ := number(digits)
			node := DeviceNode{Path: "/dev/dri/" + filepath.Base(target), Major: DRMMajor, Minor: minor}
			nodes = append(nodes, DRMNode{node, filepath.Base(filepath.Dir(filepath.Dir(target)))})
		}
	}
	return nodes, err
}

// Channel returns the node of an IMEX channel, through which GPUs of several
// hosts share memory.
func (h Host) Channel(id uint32) (DeviceNode, error) {
	if id >= h.Channels {
		return DeviceNode{}, fmt.Errorf("the driver has %d IMEX channels, and so no channel %d", h.Channels, id)
	}
	return DeviceNode{Path: fmt.Sprintf("/dev/nvidia-caps-imex-channels/channel%d", id), Major: h.ChannelMajor, Minor: id}, nil
}

// DRMOf returns the DRM nodes of the given GPUs.
func (h Host) DRMOf(gpus ...GPU) (nodes []DeviceNode) {
	for _, drm := range h.DRM {
		if slices.ContainsFunc(gpus, func(gpu GPU) bool { return gpu.BusID == drm.BusID }) {
			nodes = append(nodes, drm.DeviceNode)
		}
	}
	return nodes
}
