package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"
)

const (
	gpuMajor = 195
	gpuCount = 4
)

// probeResult is the JSON output of probe. Each field lists the minor numbers of GPUs.
type probeResult struct {
	// Present lists the GPUs that have a device node in the given directory.
	Present []int
	// Opened lists the GPUs that can be opened through that device node.
	Opened []int
	// OpenedAfterMknod lists the GPUs that can be opened through a device node that probe creates.
	OpenedAfterMknod []int
}

// probe prints which GPUs this process can open. args[0] is the directory with their device nodes.
func probe(args []string) error {
	var result probeResult
	for minor := range gpuCount {
		path := filepath.Join(args[0], fmt.Sprintf("nvidia%d", minor))
		if _, err := os.Stat(path); err == nil {
			result.Present = append(result.Present, minor)
		}
		if canOpen(path) {
			result.Opened = append(result.Opened, minor)
		}

		tempNode := fmt.Sprintf("/dev/made-%d-%d", os.Getpid(), minor)
		if err := makeCharDevice(tempNode, gpuMajor, uint32(minor)); err != nil {
			return fmt.Errorf("mknod %s: %w", tempNode, err)
		}
		if canOpen(tempNode) {
			result.OpenedAfterMknod = append(result.OpenedAfterMknod, minor)
		}
		if err := os.Remove(tempNode); err != nil {
			return err
		}
	}
	return json.NewEncoder(os.Stdout).Encode(result)
}

// openDevices creates a device node for each character device, given as MAJOR:MINOR,
// and prints the devices that it can open.
func openDevices(devices []string) error {
	tempNode := fmt.Sprint("/dev/made-", os.Getpid())
	for _, device := range devices {
		var major, minor uint32
		if _, err := fmt.Sscanf(device, "%d:%d", &major, &minor); err != nil {
			return fmt.Errorf("%q: %w", device, err)
		}
		if err := makeCharDevice(tempNode, major, minor); err != nil {
			return fmt.Errorf("mknod %s: %w", device, err)
		}
		if canOpen(tempNode) {
			fmt.Println(device)
		}
		if err := os.Remove(tempNode); err != nil {
			return err
		}
	}
	return nil
}

func makeCharDevice(path string, major, minor uint32) error {
	return unix.Mknod(path, unix.S_IFCHR|0o600, int(unix.Mkdev(major, minor)))
}

// canOpen reports whether opening the device passes the kernel's access check, which denies access with EPERM.
// A simulated device has no driver, so an open that passes the check still fails, with ENXIO or ENODEV.
func canOpen(path string) bool {
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	if err == nil {
		return file.Close() == nil
	}
	return errors.Is(err, syscall.ENXIO) || errors.Is(err, syscall.ENODEV)
}
