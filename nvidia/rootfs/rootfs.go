// Package rootfs changes a container's root filesystem from outside. The image
// decides what each path leads to, so all are resolved as the container would
// resolve them, and then opened one name at a time with no link followed.
package rootfs

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"strings"

	securejoin "github.com/cyphar/filepath-securejoin"
	"golang.org/x/sys/unix"
)

// ErrVolume is a write that would land in a volume, which may be the host's.
var ErrVolume = errors.New("the path is on a volume")

// IgnoreErrVolume passes over a change that would be made in a volume: what the
// pod has mounted there is the pod's to arrange.
func IgnoreErrVolume(err error) error {
	if errors.Is(err, ErrVolume) {
		return nil
	}
	return err
}

// Root is a container's root filesystem, with its mounts in place.
type Root struct {
	// Path is where the calling thread sees it.
	Path        string
	Descriptors Descriptors
}

// reach says how far a walk goes in making and entering directories.
type reach int

const (
	existing reach = iota
	// ownMounts makes what is missing, and enters no mount but /dev.
	ownMounts
	// anyMount makes what is missing anywhere, as runc does for a mount point.
	anyMount
)

// resolve returns a name with its links resolved inside the root.
func (r Root) resolve(name string) (string, error) {
	root := path.Clean(r.Path)
	resolved, err := securejoin.SecureJoin(root, name)
	return path.Join("/", strings.TrimPrefix(resolved, root)), err
}

// inDir calls do with a descriptor of the directory that holds name.
func (r Root) inDir(name string, how reach, do func(dir int, base string) error) (err error) {
	defer func() {
		if err != nil {
			err = fmt.Errorf("%q in the container: %w", name, err)
		}
	}()
	name = path.Join("/", name)
	resolved, err := r.resolve(path.Dir(name))
	if err != nil {
		return err
	}
	dir, err := unix.Open(r.Path, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(dir) }()
	for depth, component := range strings.FieldsFunc(resolved, func(r rune) bool { return r == '/' }) {
		next, err := descend(dir, component, how != existing)
		if err != nil {
			return err
		}
		crossed := mountOf(next) != mountOf(dir)
		_ = unix.Close(dir)
		dir = next
		// The image must not be able to send other writes there.
		intoDev := depth == 0 && component == "dev" && strings.HasPrefix(name, "/dev/")
		if how == ownMounts && crossed && !intoDev {
			return ErrVolume
		}
	}
	return do(dir, path.Base(name))
}

func descend(dir int, name string, create bool) (int, error) {
	const flags = unix.O_PATH | unix.O_DIRECTORY | unix.O_NOFOLLOW | unix.O_CLOEXEC
	next, err := unix.Openat(dir, name, flags, 0)
	if !create || !errors.Is(err, fs.ErrNotExist) {
		return next, err
	}
	if err := unix.Mkdirat(dir, name, 0o755); err != nil {
		return -1, err
	}
	return unix.Openat(dir, name, flags, 0)
}

// mountOf tells mounts apart. Before Linux 5.8 it knows only their filesystems.
func mountOf(fd int) [3]uint64 {
	var stat unix.Statx_t
	_ = unix.Statx(fd, "", unix.AT_EMPTY_PATH, unix.STATX_MNT_ID, &stat)
	return [3]uint64{stat.Mnt_id, uint64(stat.Dev_major), uint64(stat.Dev_minor)}
}

// Exists reports whether the name is taken, if only by a link that leads nowhere.
func (r Root) Exists(name string) bool {
	return r.inDir(name, existing, func(dir int, base string) error {
		return unix.Fstatat(dir, base, new(unix.Stat_t), unix.AT_SYMLINK_NOFOLLOW)
	}) == nil
}

// Read gives do a regular file, up to the size that it claims. The image may have
// put a device, a FIFO or /proc/kmsg in its place, which could block or do harm.
func (r Root) Read(name string, do func(*io.SectionReader) error) (err error) {
	if name, err = r.resolve(name); err != nil {
		return err
	}
	return r.inDir(name, existing, func(dir int, base string) error {
		handle, err := openHandle(dir, base)
		if err != nil {
			return err
		}
		defer handle.Close()
		info, err := handle.Stat()
		if err != nil || !info.Mode().IsRegular() {
			return errors.Join(fs.ErrInvalid, err)
		}
		if info.Size() == 0 {
			return do(io.NewSectionReader(handle, 0, 0))
		}
		file, err := os.Open(r.Descriptors.Path(handle))
		if err != nil {
			return err
		}
		defer file.Close()
		return do(io.NewSectionReader(file, 0, info.Size()))
	})
}

func openHandle(dir int, base string) (*os.File, error) {
	fd, err := unix.Openat(dir, base, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), base), nil
}

// WriteFile puts a file in place of whatever has the name.
func (r Root) WriteFile(name string, data []byte) error {
	return r.replace(name, func(dir int, temporary string) error {
		fd, err := unix.Openat(dir, temporary, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0o644)
		if err != nil {
			return err
		}
		file := os.NewFile(uintptr(fd), temporary)
		_, err = file.Write(data)
		return errors.Join(err, file.Close())
	})
}

// Symlink puts a link in place of whatever has the name. In /dev, which may be
// the host's, it leaves what is there.
func (r Root) Symlink(target, name string) error {
	if strings.HasPrefix(name, "/dev/") && r.Exists(name) {
		return nil
	}
	return r.replace(name, func(dir int, temporary string) error { return unix.Symlinkat(target, dir, temporary) })
}

func (r Root) replace(name string, create func(dir int, temporary string) error) error {
	return r.inDir(name, ownMounts, func(dir int, base string) error {
		temporary := ".gpuguard-" + rand.Text()
		defer func() { _ = unix.Unlinkat(dir, temporary, 0) }()
		if err := create(dir, temporary); err != nil {
			return err
		}
		err := unix.Renameat(dir, temporary, dir, base)
		if errors.Is(err, unix.EBUSY) {
			return ErrVolume
		}
		return err
	})
}

// Mknod makes a character device that anybody may open, unless the name is taken.
func (r Root) Mknod(name string, major, minor uint32) error {
	if r.Exists(name) {
		return nil
	}
	return r.inDir(name, ownMounts, func(dir int, base string) error {
		return unix.Mknodat(dir, base, unix.S_IFCHR|0o666, int(unix.Mkdev(major, minor)))
	})
}
