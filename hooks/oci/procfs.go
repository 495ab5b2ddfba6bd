package oci

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

const gpusDir = "proc/driver/nvidia/gpus"

// narrowProcfs covers the container's list of GPUs with one that has only the
// given ones. It runs as a createContainer hook: in the container's mount
// namespace, before the root is changed. Every path is opened inside rootfs
// and mounted through its descriptor, so no symlink leads out.
func narrowProcfs(rootfs string, busIDs []string) error {
	root, err := os.OpenRoot(rootfs)
	if err != nil {
		return err
	}
	defer root.Close()

	// This keeps the driver's directory within reach once it is covered.
	all, err := root.OpenRoot(gpusDir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	defer all.Close()

	const flags = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC
	if err := mountOn(root, gpusDir, "tmpfs", "tmpfs", flags, "mode=755,size=4k"); err != nil {
		return err
	}
	for _, busID := range busIDs {
		if err := reveal(root, all, busID); err != nil {
			return err
		}
	}
	return mountOn(root, gpusDir, "", "", flags|unix.MS_REMOUNT|unix.MS_RDONLY, "")
}

func reveal(root, all *os.Root, busID string) error {
	source, err := all.Open(busID)
	if err != nil {
		return err
	}
	defer source.Close()
	target := filepath.Join(gpusDir, busID)
	if err := root.Mkdir(target, 0o555); err != nil {
		return err
	}
	return mountOn(root, target, descriptorPath(source), "", unix.MS_BIND|unix.MS_REC, "")
}

func mountOn(root *os.Root, name, source, fstype string, flags uintptr, data string) error {
	target, err := root.Open(name)
	if err != nil {
		return err
	}
	defer target.Close()
	if err := unix.Mount(source, descriptorPath(target), fstype, flags, data); err != nil {
		return fmt.Errorf("mount on /%s: %w", name, err)
	}
	return nil
}

func descriptorPath(file *os.File) string { return fmt.Sprintf("/proc/self/fd/%d", file.Fd()) }
