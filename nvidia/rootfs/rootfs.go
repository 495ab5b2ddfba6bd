// Package rootfs changes a container's root filesystem from outside the container.
//
// The image is untrusted, and controls where each path leads. The methods of [Root] therefore
// first resolve a path as the container would resolve it, and then open it one component at a time
// without following symlinks.
package rootfs

import (
	"crypto/rand"
	"errors"
	"io"
	"io/fs"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// ErrVolume means that a write was refused because the path is on a volume, which may
// be a directory of the host.
var ErrVolume = errors.New("the path is on a volume")

// IgnoreErrVolume returns nil for [ErrVolume], and any other error unchanged. Callers use it
// to skip changes to a volume, because the pod is responsible for the content of its volumes.
func IgnoreErrVolume(err error) error {
	if errors.Is(err, ErrVolume) {
		return nil
	}
	return err
}

// Root is a container's root filesystem, with its mounts in place.
type Root struct {
	// Path is the path of the root filesystem as the calling thread sees it.
	Path        string
	Descriptors Descriptors
}

// Exists reports whether name exists. A dangling symlink counts as existing.
func (r Root) Exists(name string) bool {
	err := r.withParentDir(name, lookupOnly, func(dirFD int, base string) error {
		var stat unix.Stat_t
		return unix.Fstatat(dirFD, base, &stat, unix.AT_SYMLINK_NOFOLLOW)
	})
	return err == nil
}

// Read calls fn with a reader for a regular file, limited to the size that stat reports.
// The image may have put a device, a FIFO or a symlink to /proc/kmsg at the path, and
// opening or reading such a file could block or have side effects.
func (r Root) Read(name string, fn func(*io.SectionReader) error) error {
	resolved, err := r.resolve(name)
	if err != nil {
		return err
	}
	return r.withParentDir(resolved, lookupOnly, func(dirFD int, base string) error {
		handle, err := openHandle(dirFD, base)
		if err != nil {
			return err
		}
		defer handle.Close()

		info, err := handle.Stat()
		if err != nil {
			return errors.Join(fs.ErrInvalid, err)
		}
		if !info.Mode().IsRegular() {
			return fs.ErrInvalid
		}
		// Files such as /proc/kmsg are regular and have size 0. Do not open them for reading.
		if info.Size() == 0 {
			return fn(io.NewSectionReader(handle, 0, 0))
		}

		// Open the file through its handle, so that it is the same file that was checked.
		file, err := os.Open(r.Descriptors.Path(handle))
		if err != nil {
			return err
		}
		defer file.Close()
		return fn(io.NewSectionReader(file, 0, info.Size()))
	})
}

// WriteFile atomically creates or replaces a file. A symlink at name is replaced, not followed.
func (r Root) WriteFile(name string, data []byte) error {
	return r.replace(name, func(dirFD int, tempName string) error {
		fd, err := unix.Openat(dirFD, tempName, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0o644)
		if err != nil {
			return err
		}
		file := os.NewFile(uintptr(fd), tempName)
		_, writeErr := file.Write(data)
		closeErr := file.Close()
		return errors.Join(writeErr, closeErr)
	})
}

// Symlink atomically creates a symlink, replacing any file at name. It does not replace
// a file in /dev, because that directory may be the host's /dev.
func (r Root) Symlink(target, name string) error {
	if strings.HasPrefix(name, "/dev/") && r.Exists(name) {
		return nil
	}
	return r.replace(name, func(dirFD int, tempName string) error {
		return unix.Symlinkat(target, dirFD, tempName)
	})
}

// replace calls create to create a file under a temporary name, and then renames the file to name.
func (r Root) replace(name string, create func(dirFD int, tempName string) error) error {
	return r.withParentDir(name, createOutsideVolumes, func(dirFD int, base string) error {
		tempName := ".gpuguard-" + rand.Text()
		defer func() { _ = unix.Unlinkat(dirFD, tempName, 0) }()
		if err := create(dirFD, tempName); err != nil {
			return err
		}
		err := unix.Renameat(dirFD, tempName, dirFD, base)
		// EBUSY means that the file is itself a mount point.
		if errors.Is(err, unix.EBUSY) {
			return ErrVolume
		}
		return err
	})
}

// Mknod creates a character device that any user may open. It does nothing if name already exists.
func (r Root) Mknod(name string, major, minor uint32) error {
	if r.Exists(name) {
		return nil
	}
	return r.withParentDir(name, createOutsideVolumes, func(dirFD int, base string) error {
		return unix.Mknodat(dirFD, base, unix.S_IFCHR|0o666, int(unix.Mkdev(major, minor)))
	})
}
