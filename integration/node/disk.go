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
	diskMount = "/var/lib/disk"
	// ballastPath is the file with which [Node.LeaveFree] fills the disk.
	ballastPath = diskMount + "/ballast"
)

// mountDisk puts the directories of containerd, kubelet and gpuguard under /var/lib on one small filesystem.
// The image file has no name and the loop device detaches itself when it is no longer used, so neither can leak.
func mountDisk(size int64) error {
	// The image is opened through a separate bind mount. A file that is open for writing on the root mount
	// would prevent the read-only remount of the root.
	const writableCache = workDir + "/cache"
	if err := mkdirAndMount(cacheDir(), writableCache, "", unix.MS_BIND, ""); err != nil {
		return err
	}
	image, openErr := os.OpenFile(writableCache, os.O_RDWR|unix.O_TMPFILE, 0o600)
	unmountErr := unix.Unmount(writableCache, unix.MNT_DETACH)
	if err := errors.Join(openErr, unmountErr); err != nil {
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
		if err := os.Mkdir(source, 0o711); err != nil {
			return err
		}
		if err := mkdirAndMount(source, "/var/lib/"+name, "", unix.MS_BIND, ""); err != nil {
			return err
		}
	}
	return nil
}

// Disk measures the node's disk.
func (n *Node) Disk() (eviction.FilesystemUsage, error) { return eviction.MeasureFilesystem(diskMount) }

// LeaveFree fills the disk until the given fraction of its capacity is free.
// It does so by resizing a ballast file, which belongs to no pod.
func (n *Node) LeaveFree(fraction float64) error {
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

	size := info.Size() + usage.Available - int64(fraction*float64(usage.Capacity))
	if size <= 0 {
		return fmt.Errorf("less than %.0f%% of the disk is free to begin with", fraction*100)
	}
	if err := ballast.Truncate(size); err != nil {
		return err
	}
	return unix.Fallocate(int(ballast.Fd()), 0, 0, size)
}

// RemoveBallast undoes [Node.LeaveFree].
func (n *Node) RemoveBallast() error { return os.RemoveAll(ballastPath) }
