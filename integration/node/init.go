package node

import (
	"cmp"
	"errors"
	"os"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"
)

// workDir holds the daemons' config files and logs. It is on a tmpfs.
const workDir = "/run/testnode"

// runInit is the node's PID 1. It sets up the mounts, starts the program again as its child, and returns the child's
// exit status. Meanwhile it reaps orphans. The child cannot be PID 1 itself, because reaping every process would
// interfere with its waits for the commands that it starts.
func runInit(opts Options) (int, error) {
	if os.Getpid() != 1 {
		return 1, errors.New("refusing to change mounts outside a new namespace; unset " + stageVariable)
	}
	self, err := os.Executable()
	if err != nil {
		return 1, err
	}

	// mountCgroups creates a cgroup namespace, which applies only to the calling thread and the processes that it starts.
	runtime.LockOSThread()
	steps := []func() error{
		// This step must be the first, so that no mount propagates to the host.
		func() error { return mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, "") },
		func() error { return mount("proc", "/proc", "proc", 0, "") },
		func() error { return mountCgroups(opts.Kind) },
		mountScratch,
		func() error { return mountDisk(cmp.Or(opts.DiskSize, DefaultDiskSize)) },
		mountDev,
		maskSysctls,
		func() error { return mount("", "/", "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_RDONLY, "") },
		// Kubelet and containerd need shared mounts, to propagate mounts to and from containers.
		func() error { return mount("", "/", "", unix.MS_REC|unix.MS_SHARED, "") },
		func() error { return unix.Sethostname([]byte(Name)) },
	}
	for _, step := range steps {
		if err := step(); err != nil {
			return 1, err
		}
	}

	child, err := syscall.ForkExec(self, os.Args, &syscall.ProcAttr{
		Env:   append(environment(), stageVariable+"="+stageInside),
		Files: []uintptr{0, 1, 2},
	})
	if err != nil {
		return 1, err
	}
	return reapUntilExit(child)
}

// reapUntilExit reaps all processes that exit until child has exited, and returns the exit status of child.
func reapUntilExit(child int) (int, error) {
	for {
		var status unix.WaitStatus
		pid, err := unix.Wait4(-1, &status, 0, nil)
		if pid == child {
			return status.ExitStatus(), nil
		}
		if err != nil && !errors.Is(err, unix.EINTR) {
			return 1, err
		}
	}
}
