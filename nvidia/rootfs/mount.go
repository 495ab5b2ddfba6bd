package rootfs

import (
	"errors"
	"fmt"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

// Descriptors is the directory in which the calling thread finds its open files.
// A mount made through it lands on the file that was opened, wherever its name
// has come to lead since.
type Descriptors string

// OwnDescriptors serves a thread whose /proc is the one that it started with.
const OwnDescriptors Descriptors = "/proc/self/fd"

// Path returns a name for an open file.
func (d Descriptors) Path(file *os.File) string { return fmt.Sprintf("%s/%d", d, file.Fd()) }

// Bind mounts a file or a directory from outside the root on a name inside it.
// The calling thread must be in the container's mount namespace.
func (r Root) Bind(source, name string, readOnly bool) error {
	info, err := os.Stat(source)
	if err != nil {
		return err
	}
	if name, err = r.resolve(name); err != nil {
		return err
	}
	return r.inDir(name, anyMount, func(dir int, base string) error {
		var err error
		if info.IsDir() {
			err = unix.Mkdirat(dir, base, 0o755)
		} else {
			err = unix.Mknodat(dir, base, unix.S_IFREG|0o644, 0)
		}
		if err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
		if err := r.mountAt(dir, base, source, unix.MS_BIND|unix.MS_REC); err != nil || !readOnly {
			return err
		}
		return r.mountAt(dir, base, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY|unix.MS_NOSUID|unix.MS_NODEV)
	})
}

func (r Root) mountAt(dir int, base, source string, flags uintptr) error {
	target, err := openHandle(dir, base)
	if err != nil {
		return err
	}
	defer target.Close()
	return unix.Mount(source, r.Descriptors.Path(target), "", flags, "")
}
