package rootfs

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"sync"

	"golang.org/x/sys/unix"
)

// visits is served by a thread of its own that never ends. The end of a thread
// would kill each runc that it had once started, through its parent-death signal.
var visits = sync.OnceValue(func() chan<- func() {
	work := make(chan func())
	go serveOnOwnThread(work, make(chan struct{}))
	return work
})

func serveOnOwnThread(work <-chan func(), locked chan<- struct{}) {
	runtime.LockOSThread()
	close(locked)
	// All of /proc/self follows the main thread, which is held until another is found.
	if unix.Gettid() == unix.Getpid() {
		defer runtime.UnlockOSThread()
		elsewhere := make(chan struct{})
		go serveOnOwnThread(work, elsewhere)
		<-elsewhere
		return
	}
	for do := range work {
		do()
	}
}

// InMountNamespace runs do in the mount namespace of a process. The root is that of the
// namespace; do must not rely on its working directory.
func InMountNamespace(pid int, do func(Descriptors) error) error {
	result := make(chan error)
	visits() <- func() { result <- visit(pid, do) }
	return <-result
}

func visit(pid int, do func(Descriptors) error) (err error) {
	var files [3]*os.File
	for i, path := range []string{"/proc", "/proc/self/ns/mnt", fmt.Sprintf("/proc/%d/ns/mnt", pid)} {
		if files[i], err = os.Open(path); err != nil {
			return err
		}
		defer files[i].Close()
	}
	proc, home, target := files[0], files[1], files[2]
	if err = unix.Unshare(unix.CLONE_FS); err == nil {
		err = unix.Setns(int(target.Fd()), unix.CLONE_NEWNS)
	}
	if err != nil {
		return fmt.Errorf("enter the mounts of process %d: %w", pid, err)
	}
	// It is now this thread's alone. What do makes is for the container's user to read.
	unix.Umask(0)
	// The container's own /proc does not list this thread.
	if err = proc.Chdir(); err == nil {
		err = do("self/fd")
	}
	// To stay would keep the container's mounts after its end.
	return errors.Join(err, unix.Setns(int(home.Fd()), unix.CLONE_NEWNS))
}
