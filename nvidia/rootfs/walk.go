package rootfs

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"strings"

	securejoin "github.com/cyphar/filepath-securejoin"
	"golang.org/x/sys/unix"
)

// walkMode says whether withParentDir creates missing directories, and which mounts it may enter.
type walkMode int

const (
	// lookupOnly creates nothing, and enters any mount.
	lookupOnly walkMode = iota
	// createOutsideVolumes creates missing directories. It fails with ErrVolume if the path
	// enters any mount other than /dev.
	createOutsideVolumes
	// createAnywhere creates missing directories on any mount, as runc does for a mount point.
	createAnywhere
)

// resolve resolves the symlinks in name as if the root were "/". The result is an absolute path in the container.
func (r Root) resolve(name string) (string, error) {
	root := path.Clean(r.Path)
	resolved, err := securejoin.SecureJoin(root, name)
	return path.Join("/", strings.TrimPrefix(resolved, root)), err
}

// withParentDir opens the parent directory of name, and calls fn with its descriptor and the last
// component of name. That component is not resolved, and may be a symlink.
func (r Root) withParentDir(name string, mode walkMode, fn func(dirFD int, base string) error) (err error) {
	defer func() {
		if err != nil {
			err = fmt.Errorf("%q in the container: %w", name, err)
		}
	}()
	name = path.Join("/", name)
	resolvedDir, err := r.resolve(path.Dir(name))
	if err != nil {
		return err
	}

	dirFD, err := unix.Open(r.Path, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(dirFD) }()

	components := strings.FieldsFunc(resolvedDir, func(c rune) bool { return c == '/' })
	for depth, component := range components {
		childFD, err := openSubdir(dirFD, component, mode != lookupOnly)
		if err != nil {
			return err
		}
		crossedMount := statMount(childFD) != statMount(dirFD)
		_ = unix.Close(dirFD)
		dirFD = childFD

		// /dev may be entered only if the unresolved name is in /dev. Otherwise a symlink
		// in the image could redirect other writes there.
		enteredDev := depth == 0 && component == "dev" && strings.HasPrefix(name, "/dev/")
		if mode == createOutsideVolumes && crossedMount && !enteredDev {
			return ErrVolume
		}
	}
	return fn(dirFD, path.Base(name))
}

// openSubdir opens a subdirectory without following a symlink. If create is true,
// it creates the subdirectory if it is missing.
func openSubdir(dirFD int, name string, create bool) (int, error) {
	const flags = unix.O_PATH | unix.O_DIRECTORY | unix.O_NOFOLLOW | unix.O_CLOEXEC
	fd, err := unix.Openat(dirFD, name, flags, 0)
	if !create || !errors.Is(err, fs.ErrNotExist) {
		return fd, err
	}
	if err := unix.Mkdirat(dirFD, name, 0o755); err != nil {
		return -1, err
	}
	return unix.Openat(dirFD, name, flags, 0)
}

// openHandle returns an O_PATH descriptor for an entry of a directory. It does not follow
// a symlink, and it does not open a device or a FIFO for I/O.
func openHandle(dirFD int, base string) (*os.File, error) {
	fd, err := unix.Openat(dirFD, base, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), base), nil
}

// mountIdentity identifies a mount. Before Linux 5.8 mountID is always 0, so two mounts
// of the same filesystem look the same.
type mountIdentity struct {
	mountID      uint64
	major, minor uint32
}

// statMount returns the identity of the mount that an open file is on.
func statMount(fd int) mountIdentity {
	var stat unix.Statx_t
	_ = unix.Statx(fd, "", unix.AT_EMPTY_PATH, unix.STATX_MNT_ID, &stat)
	return mountIdentity{mountID: stat.Mnt_id, major: stat.Dev_major, minor: stat.Dev_minor}
}
