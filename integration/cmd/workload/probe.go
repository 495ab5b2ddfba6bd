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

// probe prints which GPUs can be opened: through the nodes in the directory
// that it is given, and through nodes that it makes itself.
func probe(args []string) error {
	var result struct{ Present, Opened, OpenedAfterMknod []int }
	for minor := range gpuCount {
		path := filepath.Join(args[0], fmt.Sprintf("nvidia%d", minor))
		if _, err := os.Stat(path); err == nil {
			result.Present = append(result.Present, minor)
		}
		if canOpen(path) {
			result.Opened = append(result.Opened, minor)
		}
		made := fmt.Sprintf("/dev/made-%d-%d", os.Getpid(), minor)
		if err := unix.Mknod(made, unix.S_IFCHR|0o600, int(unix.Mkdev(gpuMajor, uint32(minor)))); err != nil {
			return fmt.Errorf("mknod %s: %w", made, err)
		}
		if canOpen(made) {
			result.OpenedAfterMknod = append(result.OpenedAfterMknod, minor)
		}
		if err := os.Remove(made); err != nil {
			return err
		}
	}
	return json.NewEncoder(os.Stdout).Encode(result)
}

// openDevices prints those of the character devices, given as MAJOR:MINOR, that
// can be opened through a node of its own making.
func openDevices(devices []string) error {
	made := fmt.Sprint("/dev/made-", os.Getpid())
	for _, device := range devices {
		var major, minor uint32
		if _, err := fmt.Sscanf(device, "%d:%d", &major, &minor); err != nil {
			return fmt.Errorf("%q: %w", device, err)
		}
		if err := unix.Mknod(made, unix.S_IFCHR|0o600, int(unix.Mkdev(major, minor))); err != nil {
			return fmt.Errorf("mknod %s: %w", device, err)
		}
		if canOpen(made) {
			fmt.Println(device)
		}
		if err := os.Remove(made); err != nil {
			return err
		}
	}
	return nil
}

// canOpen reports whether an open gets past the kernel's access check. With no
// driver behind the node it then fails with ENXIO; a denial is EPERM.
func canOpen(path string) bool {
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	if err == nil {
		return file.Close() == nil
	}
	return errors.Is(err, syscall.ENXIO) || errors.Is(err, syscall.ENODEV)
}
