package rootfs

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

const (
	gpusDir    = "proc/driver/nvidia/gpus"
	paramsFile = "proc/driver/nvidia/params"

	tmpfsFlags = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC
)

// procMounter mounts over files in a container's /proc. It opens each path through [os.Root],
// which cannot leave the container's root, and then mounts on the open descriptor.
type procMounter struct {
	*os.Root

	descriptors Descriptors
}

// RestrictProcGPUs makes the container's /proc/driver/nvidia/gpus list only the GPUs with the
// given bus IDs, because NVIDIA's tools fail if procfs and NVML disagree. The mounts cannot be
// part of the OCI spec, because runc rejects mounts below /proc there.
//
// The calling thread must be in the container's mount namespace.
func RestrictProcGPUs(container Root, busIDs []string) error {
	root, err := os.OpenRoot(container.Path)
	if err != nil {
		return err
	}
	defer root.Close()
	m := procMounter{Root: root, descriptors: container.Descriptors}

	// Open the driver's directory first, so that it stays accessible after a tmpfs is mounted over it.
	allGPUs, err := root.OpenRoot(gpusDir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	defer allGPUs.Close()

	if err := m.disableNodeCreation(); err != nil {
		return err
	}
	if err := m.mountTmpfsOverGPUs(); err != nil {
		return err
	}
	for _, busID := range busIDs {
		target := filepath.Join(gpusDir, busID)
		if err := root.Mkdir(target, 0o555); err != nil {
			return err
		}
		if err := m.bind(allGPUs, busID, target); err != nil {
			return err
		}
	}
	return m.mount(gpusDir, "", "", tmpfsFlags|unix.MS_REMOUNT|unix.MS_RDONLY, "")
}

// disableNodeCreation stops NVIDIA's libraries from creating a device node for every GPU of the
// host. It mounts a copy of the driver's params file, with ModifyDeviceFiles turned off, over the
// original. The copy is stored on a tmpfs over gpusDir, which the caller then hides with a second tmpfs.
func (m procMounter) disableNodeCreation() error {
	params, _ := m.ReadFile(paramsFile)
	edited := bytes.Replace(params, []byte("ModifyDeviceFiles: 1"), []byte("ModifyDeviceFiles: 0"), 1)
	if bytes.Equal(params, edited) {
		return nil
	}
	if err := m.mountTmpfsOverGPUs(); err != nil {
		return err
	}
	const paramsCopy = gpusDir + "/params"
	if err := m.WriteFile(paramsCopy, edited, 0o444); err != nil {
		return err
	}
	return m.bind(m.Root, paramsCopy, paramsFile)
}

func (m procMounter) mountTmpfsOverGPUs() error {
	return m.mount(gpusDir, "tmpfs", "tmpfs", tmpfsFlags, "mode=755,size=64k")
}

// bind bind-mounts name, which is relative to sourceRoot, on target in the container.
func (m procMounter) bind(sourceRoot *os.Root, name, target string) error {
	source, err := sourceRoot.Open(name)
	if err != nil {
		return err
	}
	defer source.Close()
	return m.mount(target, m.descriptors.Path(source), "", unix.MS_BIND|unix.MS_REC, "")
}

func (m procMounter) mount(name, source, fstype string, flags uintptr, data string) error {
	target, err := m.Open(name)
	if err != nil {
		return err
	}
	defer target.Close()
	if err := unix.Mount(source, m.descriptors.Path(target), fstype, flags, data); err != nil {
		return fmt.Errorf("mount on /%s: %w", name, err)
	}
	return nil
}
