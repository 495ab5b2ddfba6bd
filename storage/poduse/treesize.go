package poduse

import (
	"context"
	"os"
	"syscall"
)

const (
	// maxDepth limits how deep a walk goes, and so the number of file descriptors that it holds open.
	maxDepth = 128
	// readDirBatch is the number of directory entries that are read at a time.
	readDirBatch = 256
	// statBlockSize is the unit of st_blocks in stat(2).
	statBlockSize = 512
)

// treeSize returns the disk usage of the files under dir, like "du -x". If ctx ends, it returns
// what it has counted so far.
//
// A pod can change the tree during the walk. So the walk ignores errors, and uses [os.Root] so that
// a symlink cannot lead it out of the tree.
func treeSize(ctx context.Context, dir string) int64 {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return 0
	}
	defer root.Close()

	info, err := root.Stat(".")
	if err != nil {
		return 0
	}
	device := info.Sys().(*syscall.Stat_t).Dev
	return subtreeSize(ctx, root, device, maxDepth)
}

// subtreeSize returns the disk usage of the files under root that are on device. It descends at most depthLeft levels.
func subtreeSize(ctx context.Context, root *os.Root, device uint64, depthLeft int) int64 {
	dir, err := root.Open(".")
	if err != nil {
		return 0
	}
	defer dir.Close()

	var size int64
	for ctx.Err() == nil {
		names, _ := dir.Readdirnames(readDirBatch)
		if len(names) == 0 {
			break
		}
		for _, name := range names {
			size += entrySize(ctx, root, name, device, depthLeft)
		}
	}
	return size
}

// entrySize returns the disk usage of one entry of parent. For a directory, that includes its contents.
func entrySize(ctx context.Context, parent *os.Root, name string, device uint64, depthLeft int) int64 {
	info, err := parent.Lstat(name)
	if err != nil {
		return 0
	}
	stat := info.Sys().(*syscall.Stat_t)
	if stat.Dev != device {
		return 0
	}

	size := stat.Blocks * statBlockSize
	if !info.IsDir() {
		// Each hard link counts for an equal part of the file, so that the walk does not have to remember inodes.
		return size / max(int64(stat.Nlink), 1)
	}

	// The "/." makes the open fail if the entry is no longer a directory. If the pod had replaced it
	// with a FIFO, a plain open would block.
	child, err := parent.OpenRoot(name + "/.")
	if err != nil {
		return size
	}
	defer child.Close()
	if depthLeft > 0 {
		size += subtreeSize(ctx, child, device, depthLeft-1)
	}
	return size
}
