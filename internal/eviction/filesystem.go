package eviction

import (
	"io/fs"

	"golang.org/x/sys/unix"
)

// FilesystemID identifies a filesystem by its device number.
type FilesystemID uint64

// FilesystemUsage is a measurement of a filesystem's size and free space.
type FilesystemUsage struct {
	// Path is the directory that was measured.
	Path   string
	Device FilesystemID
	// Capacity is the size of the filesystem in bytes.
	Capacity int64
	// Available is the free space in bytes. It excludes the blocks reserved for root, which kubelet counts as used.
	Available int64
	// Inodes is the total number of inodes. It is 0 on a filesystem that allocates inodes on demand.
	Inodes     int64
	InodesFree int64
}

// MeasureFilesystem returns the usage of the filesystem that holds path.
func MeasureFilesystem(path string) (FilesystemUsage, error) {
	var (
		file  unix.Stat_t
		stats unix.Statfs_t
	)
	if err := unix.Stat(path, &file); err != nil {
		return FilesystemUsage{}, &fs.PathError{Op: "stat", Path: path, Err: err}
	}
	if err := unix.Statfs(path, &stats); err != nil {
		return FilesystemUsage{}, &fs.PathError{Op: "statfs", Path: path, Err: err}
	}
	return FilesystemUsage{
		Path:       path,
		Device:     FilesystemID(file.Dev),
		Capacity:   int64(stats.Blocks) * stats.Frsize,
		Available:  int64(stats.Bavail) * stats.Frsize,
		Inodes:     int64(stats.Files),
		InodesFree: int64(stats.Ffree),
	}, nil
}
