package node

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"

	ctrmount "github.com/containerd/containerd/v2/core/mount"
	"golang.org/x/sys/unix"

	"github.com/gpuguard/gpuguard/internal/eviction"
)

const (
	diskMount   = "/var/lib/disk"
	ballastPath = diskMount + "/ballast"
)

// mountDisk puts containerd, kubelet and the journal on one small filesystem.
// Its image has no name and its loop device clears itself, so neither can leak.
func mountDisk(size int64) error {
	// A file open for writing on the root mount would keep that from becoming read-only.
	const writable = workDir + "/cache"
	if err := mkdirAndMount(cacheDir(), writable, "", unix.MS_BIND, ""); err != nil {
		return err
	}
	image, err := os.OpenFile(writable, os.O_RDWR|unix.O_TMPFILE, 0o600)
	if err := errors.Join(err, unix.Unmount(writable, unix.MNT_DETACH)); err != nil {
		return err
	}
	defer image.Close()
	if err := image.Truncate(size); err != nil {
		return err
	}
	loop, err := ctrmount.SetupLoop(fmt.Sprintf("/proc/self/fd/%d", image.Fd()), ctrmount.LoopParams{Autoclear: true})
	if err != nil {
		return err
	}
	defer loop.Close()
	mkfs := exec.Command("mke2fs", "-q", "-t", "ext4", "-b", "4096", "-m", "0", "-O", "^has_journal", loop.Name())
	mkfs.Env = debianEnvironment()
	if output, err := mkfs.CombinedOutput(); err != nil {
		return fmt.Errorf("mke2fs: %w: %s", err, output)
	}
	if err := mkdirAndMount(loop.Name(), diskMount, "ext4", 0, "nobarrier"); err != nil {
		return err
	}
	for _, name := range []string{"containerd", "kubelet", "gpuguard"} {
		source := filepath.Join(diskMount, name)
		err = errors.Join(err, os.Mkdir(source, 0o711), mkdirAndMount(source, "/var/lib/"+name, "", unix.MS_BIND, ""))
	}
	return err
}

// Disk measures the node's disk.
func (n *Node) Disk() (eviction.FilesystemUsage, error) { return eviction.MeasureFilesystem(diskMount) }

// LeaveFree fills the disk, with a file that belongs to no pod, until the given
// share of it is left.
func (n *Node) LeaveFree(share float64) error {
	ballast, err := os.OpenFile(ballastPath, os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	defer ballast.Close()
	info, err := ballast.Stat()
	if err != nil {
		return err
	}
	usage, err := n.Disk()
	if err != nil {
		return err
	}
	size := info.Size() + usage.Available - int64(share*float64(usage.Capacity))
	if size <= 0 {
		return fmt.Errorf("less than %.0f%% of the disk is free to begin with", share*100)
	}
	return errors.Join(ballast.Truncate(size), unix.Fallocate(int(ballast.Fd()), 0, 0, size))
}

// RemoveBallast undoes [Node.LeaveFree].
func (n *Node) RemoveBallast() error { return os.RemoveAll(ballastPath) }
