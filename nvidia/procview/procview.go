// Package procview makes a container's /proc/driver/nvidia agree with its
// grant. NVIDIA's tools fail where it and NVML disagree, and runc takes no
// mounts below /proc.
package procview

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/gpuguard/gpuguard/internal/rootfs"
)

const (
	gpusDir    = "proc/driver/nvidia/gpus"
	paramsFile = "proc/driver/nvidia/params"

	tmpfsFlags = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC
)

// view opens every path inside the root, and mounts through its descriptor.
type view struct {
	*os.Root

	descriptors rootfs.Descriptors
}

// Narrow covers the container's list of GPUs with one that has only the given
// ones. The calling thread must be in the container's mount namespace.
func Narrow(container rootfs.Root, busIDs []string) error {
	root, err := os.OpenRoot(container.Path)
	if err != nil {
		return err
	}
	defer root.Close()
	v := view{root, container.Descriptors}

	// This keeps the driver's directory within reach once it is covered.
	all, err := root.OpenRoot(gpusDir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	defer all.Close()

	if err := v.keepNodesFromComingBack(); err != nil {
		return err
	}
	if err := v.coverGPUs(); err != nil {
		return err
	}
	for _, busID := range busIDs {
		target := filepath.Join(gpusDir, busID)
		if err := root.Mkdir(target, 0o555); err != nil {
			return err
		}
		if err := v.bind(all, busID, target); err != nil {
			return err
		}
	}
	return v.mount(gpusDir, "", "", tmpfsFlags|unix.MS_REMOUNT|unix.MS_RDONLY, "")
}

// keepNodesFromComingBack turns off the parameter that has NVIDIA's libraries
// make a node for each of the host's GPUs. Its copy lives under the list of GPUs.
func (v view) keepNodesFromComingBack() error {
	params, _ := v.ReadFile(paramsFile)
	changed := bytes.Replace(params, []byte("ModifyDeviceFiles: 1"), []byte("ModifyDeviceFiles: 0"), 1)
	if bytes.Equal(params, changed) {
		return nil
	}
	if err := v.coverGPUs(); err != nil {
		return err
	}
	const copied = gpusDir + "/params"
	if err := v.WriteFile(copied, changed, 0o444); err != nil {
		return err
	}
	return v.bind(v.Root, copied, paramsFile)
}

func (v view) coverGPUs() error {
	return v.mount(gpusDir, "tmpfs", "tmpfs", tmpfsFlags, "mode=755,size=64k")
}

func (v view) bind(from *os.Root, name, target string) error {
	source, err := from.Open(name)
	if err != nil {
		return err
	}
	defer source.Close()
	return v.mount(target, v.descriptors.Path(source), "", unix.MS_BIND|unix.MS_REC, "")
}

func (v view) mount(name, source, fstype string, flags uintptr, data string) error {
	target, err := v.Open(name)
	if err != nil {
		return err
	}
	defer target.Close()
	if err := unix.Mount(source, v.descriptors.Path(target), fstype, flags, data); err != nil {
		return fmt.Errorf("mount on /%s: %w", name, err)
	}
	return nil
}
