package node

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

// GPUs are the simulated GPUs. They are device nodes without a driver, and the kernel checks access to them as it does
// for real GPUs. As on real machines, the minor numbers are not in bus order. integration/driver has the same list.
var GPUs = []inventory.GPU{
	{UUID: "GPU-aaaaaaaa-0000-4000-8000-000000000000", BusID: "0000:17:00.0", Minor: 2},
	{UUID: "GPU-bbbbbbbb-0000-4000-8000-000000000000", BusID: "0000:31:00.0", Minor: 3},
	{UUID: "GPU-cccccccc-0000-4000-8000-000000000000", BusID: "0000:b1:00.0", Minor: 0},
	{UUID: "GPU-dddddddd-0000-4000-8000-000000000000", BusID: "0000:ca:00.0", Minor: 1},
}

// The simulated driver's dynamic major numbers. The kernel allocates real ones from 511 downwards, and does not get this low.
const (
	capsMajor = 400 + iota
	channelMajor
	uvmMajor
)

const (
	driverProcDir = "/proc/driver/nvidia"

	// The simulated GPUs take DRM minor numbers from lastCardMinor downwards. No real card has such high numbers.
	lastCardMinor = 63
	// renderMinorOffset is the difference between the minor numbers of a GPU's render node and its card node.
	renderMinorOffset = 128
)

// Simulated devices other than the GPUs.
var (
	// MIGConfig is the capability device that allows changes to the MIG configuration.
	MIGConfig = inventory.CapabilityNode(capsMajor, 1)
	// MIGMonitor is the capability device that allows monitoring of all MIG devices.
	MIGMonitor = inventory.CapabilityNode(capsMajor, 2)
	// OtherVendorsCard is a DRM device that is not from NVIDIA, like the graphics of a server's management controller.
	OtherVendorsCard = inventory.DeviceNode{Path: "/dev/dri/card59", Major: inventory.DRMMajor, Minor: 59}
)

// Channel returns the device node of an IMEX channel. Only channels 0 and 1 exist in the node's /dev.
func Channel(id uint32) inventory.DeviceNode {
	return inventory.DeviceNode{
		Path:  fmt.Sprintf("/dev/nvidia-caps-imex-channels/channel%d", id),
		Major: channelMajor,
		Minor: id,
	}
}

// DRM returns a GPU's card and render nodes.
func DRM(gpu inventory.GPU) []inventory.DeviceNode {
	card := lastCardMinor - gpu.Minor
	render := card + renderMinorOffset
	return []inventory.DeviceNode{
		{Path: fmt.Sprint("/dev/dri/card", card), Major: inventory.DRMMajor, Minor: card},
		{Path: fmt.Sprint("/dev/dri/renderD", render), Major: inventory.DRMMajor, Minor: render},
	}
}

// Minors returns the sorted minor numbers of the GPUs with the given UUIDs.
func Minors(uuids ...string) (minors []int) {
	for _, gpu := range GPUs {
		if slices.Contains(uuids, gpu.UUID) {
			minors = append(minors, int(gpu.Minor))
		}
	}
	slices.Sort(minors)
	return minors
}

// simulateGPUs creates the files that NVIDIA's kernel module would provide in /proc, /sys and /dev.
func simulateGPUs(context.Context) error {
	if err := simulateMajors(); err != nil {
		return err
	}
	if err := makeSysfsWritable(); err != nil {
		return err
	}
	const params = "ModifyDeviceFiles: 1\nDeviceFileMode: 438\nImexChannelCount: 2048\n"
	if err := WriteFile(driverProcDir+"/params", params); err != nil {
		return err
	}
	if err := WriteFile(inventory.CapsDir+"/mig-minors", migMinors()); err != nil {
		return err
	}
	if err := simulateDRM("0000:03:00.0", OtherVendorsCard); err != nil {
		return err
	}

	nodes := []inventory.DeviceNode{
		{Path: "/dev/nvidiactl", Major: inventory.Major, Minor: 255},
		{Path: "/dev/nvidia-uvm", Major: uvmMajor},
		MIGConfig,
		MIGMonitor,
		Channel(0),
		Channel(1),
	}
	for _, gpu := range GPUs {
		if err := writeGPUInformation(gpu); err != nil {
			return err
		}
		if err := simulateDRM(gpu.BusID, DRM(gpu)...); err != nil {
			return err
		}
		nodes = append(nodes, gpu.Nodes()...)
	}
	return makeDeviceNodes(nodes...)
}

// writeGPUInformation writes the GPU's "information" file in procfs. An empty UUID is left out.
func writeGPUInformation(gpu inventory.GPU) error {
	uuidLine := ""
	if gpu.UUID != "" {
		uuidLine = "GPU UUID: \t " + gpu.UUID + "\n"
	}
	const format = "Model: \t\t Simulated GPU\n%sBus Location: \t %s\nDevice Minor: \t %d\nGPU Excluded:\t No\n"
	path := filepath.Join(inventory.ProcDir, gpu.BusID, "information")
	return WriteFile(path, fmt.Sprintf(format, uuidLine, gpu.BusID, gpu.Minor))
}

func makeDeviceNodes(nodes ...inventory.DeviceNode) error {
	for _, node := range nodes {
		if err := os.MkdirAll(filepath.Dir(node.Path), 0o755); err != nil {
			return err
		}
		if err := makeCharDevice(node.Path, node.Major, node.Minor); err != nil {
			return err
		}
	}
	return nil
}

// simulateMajors mounts a copy of /proc/devices over the original. The copy also lists the simulated driver's major numbers.
func simulateMajors() error {
	const (
		heading  = "Character devices:\n"
		copyPath = workDir + "/devices"
	)
	listing, err := os.ReadFile("/proc/devices")
	if err != nil {
		return err
	}
	majors := fmt.Sprintf("%d nvidia-caps-imex-channels\n%d nvidia-caps\n%d nvidia-uvm\n", channelMajor, capsMajor, uvmMajor)
	if err := WriteFile(copyPath, strings.Replace(string(listing), heading, heading+majors, 1)); err != nil {
		return err
	}
	return mount(copyPath, "/proc/devices", "", unix.MS_BIND, "")
}

// makeSysfsWritable mounts a tmpfs over the two sysfs directories to which [simulateDRM] adds entries.
// It recreates the symlinks that the directories had, except for the links to the host's DRM devices.
func makeSysfsWritable() error {
	for _, dir := range []string{"/sys/dev/char", "/sys/bus/pci/devices"} {
		links := map[string]string{}
		names, _ := filepath.Glob(dir + "/*")
		for _, name := range names {
			links[name], _ = os.Readlink(name)
		}
		if err := mountTmpfs(dir); err != nil {
			return err
		}
		for name, target := range links {
			if strings.Contains(target, "/drm/") {
				continue
			}
			if err := os.Symlink(target, name); err != nil {
				return err
			}
		}
	}
	return nil
}

// simulateDRM creates DRM device nodes, and the sysfs entries that link them to the PCI device at busID.
func simulateDRM(busID string, nodes ...inventory.DeviceNode) error {
	device := "/sys/bus/pci/devices/" + busID
	if err := os.RemoveAll(device); err != nil {
		return err
	}
	if err := makeDeviceNodes(nodes...); err != nil {
		return err
	}
	for _, node := range nodes {
		dir := filepath.Join(device, "drm", filepath.Base(node.Path))
		if err := os.MkdirAll(dir, 0o755); err != nil {
			return err
		}
		if err := os.Symlink(dir, fmt.Sprintf("/sys/dev/char/%d:%d", node.Major, node.Minor)); err != nil {
			return err
		}
	}
	return nil
}

// HideUUID removes a GPU's UUID from procfs until the test ends.
// A real driver shows no UUID there until it has read the UUID from the card.
func HideUUID(t *testing.T, gpu inventory.GPU) {
	t.Helper()
	require.NoError(t, writeGPUInformation(inventory.GPU{BusID: gpu.BusID, Minor: gpu.Minor}))
	undo(t, func(context.Context) error { return writeGPUInformation(gpu) })
}
