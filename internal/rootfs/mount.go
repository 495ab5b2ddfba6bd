package rootfs

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"runtime"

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

// Enter runs do in the mount namespace of a process, on a thread that then ends.
// The root is that of the namespace; do must not rely on its working directory.
func Enter(pid int, do func(Descriptors) error) error {
	result := make(chan error)
	go func() {
		runtime.LockOSThread()
		// The main thread cannot end, and all of /proc/self follows it.
		if unix.Gettid() == unix.Getpid() {
			defer runtime.UnlockOSThread()
			result <- Enter(pid, do)
			return
		}
		if err := joinMounts(pid); err != nil {
			result <- fmt.Errorf("enter the mounts of process %d: %w", pid, err)
			return
		}
		result <- do("self/fd")
	}()
	return <-result
}

// joinMounts leaves the thread in the /proc that it knew: the container's own
// does not list it.
func joinMounts(pid int) error {
	proc, err := os.Open("/proc")
	if err != nil {
		return err
	}
	defer proc.Close()
	namespace, err := os.Open(fmt.Sprintf("/proc/%d/ns/mnt", pid))
	if err != nil {
		return err
	}
	defer namespace.Close()
	if err := unix.Unshare(unix.CLONE_FS); err != nil {
		return err
	}
	if err := unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNS); err != nil {
		return err
	}
	return proc.Chdir()
}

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
