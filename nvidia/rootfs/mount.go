package rootfs

import (
	"errors"
	"fmt"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

// Descriptors is the path of the procfs directory that lists the open file descriptors of the
// calling thread. A mount on a path in that directory goes on the file that was opened, even if
// the file's name has since been changed to point somewhere else.
type Descriptors string

// OwnDescriptors is the directory for a thread that still sees the /proc that it started with.
const OwnDescriptors Descriptors = "/proc/self/fd"

// Path returns a path that refers to an open file.
func (d Descriptors) Path(file *os.File) string { return fmt.Sprintf("%s/%d", d, file.Fd()) }

// Bind bind-mounts source, a file or directory outside the root, on name inside the root. It
// creates the mount point if needed. The calling thread must be in the container's mount namespace.
func (r Root) Bind(source, name string, readOnly bool) error {
	info, err := os.Stat(source)
	if err != nil {
		return err
	}
	resolved, err := r.resolve(name)
	if err != nil {
		return err
	}
	return r.withParentDir(resolved, createAnywhere, func(dirFD int, base string) error {
		if err := createMountPoint(dirFD, base, info.IsDir()); err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
		if err := r.mountAt(dirFD, base, source, unix.MS_BIND|unix.MS_REC); err != nil {
			return err
		}
		if !readOnly {
			return nil
		}
		return r.mountAt(dirFD, base, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY|unix.MS_NOSUID|unix.MS_NODEV)
	})
}

func createMountPoint(dirFD int, base string, isDir bool) error {
	if isDir {
		return unix.Mkdirat(dirFD, base, 0o755)
	}
	return unix.Mknodat(dirFD, base, unix.S_IFREG|0o644, 0)
}

// mountAt mounts source on an entry of a directory, without following a symlink.
func (r Root) mountAt(dirFD int, base, source string, flags uintptr) error {
	target, err := openHandle(dirFD, base)
	if err != nil {
		return err
	}
	defer target.Close()
	return unix.Mount(source, r.Descriptors.Path(target), "", flags, "")
}
