// Package disk measures filesystems the way kubelet does.
package disk

import (
	"io/fs"

	"golang.org/x/sys/unix"
)

// Device identifies a filesystem.
type Device uint64

// Usage is a filesystem's state at one moment.
type Usage struct {
	// Path is the directory that was measured.
	Path   string
	Device Device
	// Available leaves out the blocks reserved for root, which kubelet counts as used.
	Capacity, Available int64
	// Inodes is 0 on a filesystem that allocates them on demand.
	Inodes, InodesFree int64
}

// Measure returns the usage of the filesystem that holds path.
func Measure(path string) (Usage, error) {
	var (
		file  unix.Stat_t
		stats unix.Statfs_t
	)
	if err := unix.Stat(path, &file); err != nil {
		return Usage{}, &fs.PathError{Op: "stat", Path: path, Err: err}
	}
	if err := unix.Statfs(path, &stats); err != nil {
		return Usage{}, &fs.PathError{Op: "statfs", Path: path, Err: err}
	}
	return Usage{
		Path:       path,
		Device:     Device(file.Dev),
		Capacity:   int64(stats.Blocks) * stats.Frsize,
		Available:  int64(stats.Bavail) * stats.Frsize,
		Inodes:     int64(stats.Files),
		InodesFree: int64(stats.Ffree),
	}, nil
}
