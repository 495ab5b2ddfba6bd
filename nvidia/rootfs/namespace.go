package rootfs

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"sync"

	"golang.org/x/sys/unix"
)

// workerQueue returns the channel of the worker thread, which it starts on first use. The
// worker runs one function at a time, so the channel also serializes all namespace switches.
//
// The thread must never exit. It may have started runc processes before it became the worker,
// and the parent-death signal of those processes would kill them when the thread exits.
var workerQueue = sync.OnceValue(func() chan<- func() {
	queue := make(chan func())
	go runWorker(queue, make(chan struct{}))
	return queue
})

// runWorker runs the functions from queue on a dedicated thread that is not the main thread.
// It closes threadLocked once the goroutine is locked to a thread.
func runWorker(queue <-chan func(), threadLocked chan<- struct{}) {
	runtime.LockOSThread()
	close(threadLocked)

	// /proc/self describes the main thread, so that thread must not change its namespace. Keep
	// the main thread locked until a second goroutine has locked another thread to be the worker.
	if unix.Gettid() == unix.Getpid() {
		defer runtime.UnlockOSThread()
		otherThreadLocked := make(chan struct{})
		go runWorker(queue, otherThreadLocked)
		<-otherThreadLocked
		return
	}

	for fn := range queue {
		fn()
	}
}

// InMountNamespace runs fn in the mount namespace of a process. For fn, "/" is the root of
// that namespace, and the working directory is unspecified. Calls run one at a time, so
// fn must not call InMountNamespace.
func InMountNamespace(pid int, fn func(Descriptors) error) error {
	result := make(chan error)
	workerQueue() <- func() { result <- runInMountNamespace(pid, fn) }
	return <-result
}

// runInMountNamespace switches the calling thread to the namespace, runs fn, and switches
// back. It must run on the worker thread.
func runInMountNamespace(pid int, fn func(Descriptors) error) error {
	procDir, err := os.Open("/proc")
	if err != nil {
		return err
	}
	defer procDir.Close()
	originalNamespace, err := os.Open("/proc/self/ns/mnt")
	if err != nil {
		return err
	}
	defer originalNamespace.Close()
	targetNamespace, err := os.Open(fmt.Sprintf("/proc/%d/ns/mnt", pid))
	if err != nil {
		return err
	}
	defer targetNamespace.Close()

	if err := enterMountNamespace(targetNamespace); err != nil {
		return fmt.Errorf("enter the mount namespace of process %d: %w", pid, err)
	}
	// Clear the umask, so that the container's user can read the files that fn creates.
	// After unshare(CLONE_FS), this affects only the current thread.
	unix.Umask(0)

	// The container's /proc does not list this thread. Make the original /proc the working
	// directory, so that fn can find its descriptors through a relative path.
	err = procDir.Chdir()
	if err == nil {
		err = fn("self/fd")
	}

	// Always switch back. Otherwise this thread would keep the mounts alive after the container has exited.
	leaveErr := unix.Setns(int(originalNamespace.Fd()), unix.CLONE_NEWNS)
	return errors.Join(err, leaveErr)
}

func enterMountNamespace(namespace *os.File) error {
	// setns fails for a thread that shares its root and working directory with other threads.
	if err := unix.Unshare(unix.CLONE_FS); err != nil {
		return err
	}
	return unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNS)
}
