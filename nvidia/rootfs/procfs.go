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

// This file makes a container's /proc/driver/nvidia list only the container's GPUs. NVIDIA's
// tools fail if procfs and NVML disagree, and runc accepts no mounts below /proc in a spec.

const (
	gpusDir    = "proc/driver/nvidia/gpus"
	paramsFile = "proc/driver/nvidia/params"

	tmpfsFlags = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC
)

// procView opens every path inside the root, and mounts through its descriptor.
type procView struct {
	*os.Root

	descriptors Descriptors
}

// RestrictProcGPUs covers the container's list of GPUs with one that has only the given
// ones. The calling thread must be in the container's mount namespace.
func RestrictProcGPUs(container Root, busIDs []string) error {
	root, err := os.OpenRoot(container.Path)
	if err != nil {
		return err
	}
	defer root.Close()
	v := procView{root, container.Descriptors}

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
func (v procView) keepNodesFromComingBack() error {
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

func (v procView) coverGPUs() error {
	return v.mount(gpusDir, "tmpfs", "tmpfs", tmpfsFlags, "mode=755,size=64k")
}

func (v procView) bind(from *os.Root, name, target string) error {
	source, err := from.Open(name)
	if err != nil {
		return err
	}
	defer source.Close()
	return v.mount(target, v.descriptors.Path(source), "", unix.MS_BIND|unix.MS_REC, "")
}

func (v procView) mount(name, source, fstype string, flags uintptr, data string) error {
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
