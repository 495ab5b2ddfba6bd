package node

import (
	"context"
	"errors"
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

// GPUs are the simulated GPUs: device nodes with no driver behind them, on
// which the kernel's access checks work as on real ones. As on real machines,
// the minors are not in bus order. integration/driver has the same list.
var GPUs = []inventory.GPU{
	{UUID: "GPU-aaaaaaaa-0000-4000-8000-000000000000", BusID: "0000:17:00.0", Minor: 2},
	{UUID: "GPU-bbbbbbbb-0000-4000-8000-000000000000", BusID: "0000:31:00.0", Minor: 3},
	{UUID: "GPU-cccccccc-0000-4000-8000-000000000000", BusID: "0000:b1:00.0", Minor: 0},
	{UUID: "GPU-dddddddd-0000-4000-8000-000000000000", BusID: "0000:ca:00.0", Minor: 1},
}

// The kernel hands out dynamic majors from 511 down, and does not get to these.
const (
	capsMajor = 400 + iota
	channelMajor
	uvmMajor
)

const driverProcDir = "/proc/driver/nvidia"

// Further simulated devices. No real card has such high DRM minors.
var (
	MIGConfig  = inventory.CapabilityNode(capsMajor, 1)
	MIGMonitor = inventory.CapabilityNode(capsMajor, 2)
	// OtherVendorsCard stands for the graphics of a server's management controller.
	OtherVendorsCard = inventory.DeviceNode{Path: "/dev/dri/card59", Major: inventory.DRMMajor, Minor: 59}
)

// Channel returns an IMEX channel. The host has nodes for 0 and 1.
func Channel(id uint32) inventory.DeviceNode {
	return inventory.DeviceNode{Path: fmt.Sprintf("/dev/nvidia-caps-imex-channels/channel%d", id), Major: channelMajor, Minor: id}
}

// DRM returns a GPU's card and render nodes.
func DRM(gpu inventory.GPU) []inventory.DeviceNode {
	card := 63 - gpu.Minor
	return []inventory.DeviceNode{
		{Path: fmt.Sprint("/dev/dri/card", card), Major: inventory.DRMMajor, Minor: card},
		{Path: fmt.Sprint("/dev/dri/renderD", card+128), Major: inventory.DRMMajor, Minor: card + 128},
	}
}

// Minors returns the sorted minors of the GPUs with the given UUIDs.
func Minors(uuids ...string) (minors []int) {
	for _, gpu := range GPUs {
		if slices.Contains(uuids, gpu.UUID) {
			minors = append(minors, int(gpu.Minor))
		}
	}
	slices.Sort(minors)
	return minors
}

// simulateGPUs makes what the kernel's part of the driver would.
func simulateGPUs(context.Context) error {
	if err := errors.Join(simulateMajors(), makeSysfsWritable()); err != nil {
		return err
	}
	nodes := []inventory.DeviceNode{
		{Path: "/dev/nvidiactl", Major: inventory.Major, Minor: 255}, {Path: "/dev/nvidia-uvm", Major: uvmMajor}, MIGConfig, MIGMonitor, Channel(0), Channel(1),
	}
	err := errors.Join(
		WriteFile(driverProcDir+"/params", "ModifyDeviceFiles: 1\nDeviceFileMode: 438\nImexChannelCount: 2048\n"),
		WriteFile(inventory.CapsDir+"/mig-minors", migMinors()),
		simulateDRM("0000:03:00.0", OtherVendorsCard),
	)
	for _, gpu := range GPUs {
		err = errors.Join(err, writeGPUInformation(gpu), simulateDRM(gpu.BusID, DRM(gpu)...))
		nodes = append(nodes, gpu.Nodes()...)
	}
	return errors.Join(err, makeDeviceNodes(nodes...))
}

func writeGPUInformation(gpu inventory.GPU) error {
	uuid := ""
	if gpu.UUID != "" {
		uuid = "GPU UUID: \t " + gpu.UUID + "\n"
	}
	return WriteFile(filepath.Join(inventory.ProcDir, gpu.BusID, "information"),
		fmt.Sprintf("Model: \t\t Simulated GPU\n%sBus Location: \t %s\nDevice Minor: \t %d\nGPU Excluded:\t No\n", uuid, gpu.BusID, gpu.Minor))
}

func makeDeviceNodes(nodes ...inventory.DeviceNode) (err error) {
	for _, node := range nodes {
		err = errors.Join(err, os.MkdirAll(filepath.Dir(node.Path), 0o755), makeCharDevice(node.Path, node.Major, node.Minor))
	}
	return err
}

func simulateMajors() error {
	listing, err := os.ReadFile("/proc/devices")
	if err != nil {
		return err
	}
	const heading, standIn = "Character devices:\n", workDir + "/devices"
	majors := fmt.Sprintf("%d nvidia-caps-imex-channels\n%d nvidia-caps\n%d nvidia-uvm\n", channelMajor, capsMajor, uvmMajor)
	if err := WriteFile(standIn, strings.Replace(string(listing), heading, heading+majors, 1)); err != nil {
		return err
	}
	return mount(standIn, "/proc/devices", "", unix.MS_BIND, "")
}

// makeSysfsWritable makes two directories of links writable, with the links they had.
func makeSysfsWritable() (err error) {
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
			if !strings.Contains(target, "/drm/") {
				err = errors.Join(err, os.Symlink(target, name))
			}
		}
	}
	return err
}

func simulateDRM(busID string, nodes ...inventory.DeviceNode) error {
	device := "/sys/bus/pci/devices/" + busID
	err := errors.Join(os.RemoveAll(device), makeDeviceNodes(nodes...))
	for _, node := range nodes {
		dir := filepath.Join(device, "drm", filepath.Base(node.Path))
		err = errors.Join(err, os.MkdirAll(dir, 0o755), os.Symlink(dir, fmt.Sprintf("/sys/dev/char/%d:%d", node.Major, node.Minor)))
	}
	return err
}

// ForgetUUID takes a GPU's UUID out of procfs for the length of the test, as a
// driver does that has not read it from the card.
func ForgetUUID(t *testing.T, gpu inventory.GPU) {
	t.Helper()
	require.NoError(t, writeGPUInformation(inventory.GPU{BusID: gpu.BusID, Minor: gpu.Minor}))
	undo(t, func(context.Context) error { return writeGPUInformation(gpu) })
}
