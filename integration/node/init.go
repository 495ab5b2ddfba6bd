package node

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/gpuguard/gpuguard/internal/cgroup"
)

const (
	// workDir holds the daemons' settings and logs, in memory.
	workDir  = "/run/testnode"
	dmiClass = "/sys/class/dmi"
)

// runInit is PID 1: it furnishes the namespaces, starts the program again and
// reaps orphans, which that process could not do and also wait for its children.
func runInit(opts Options) (int, error) {
	if os.Getpid() != 1 {
		return 1, errors.New("refusing to change mounts outside a new namespace; unset " + stageVariable)
	}
	self, err := os.Executable()
	if err != nil {
		return 1, err
	}
	// The new cgroup namespace is this thread's, and its children's.
	runtime.LockOSThread()
	for _, step := range []func() error{
		// First of all, so that no mount reaches the machine.
		func() error { return mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, "") },
		func() error { return mount("proc", "/proc", "proc", 0, "") },
		func() error { return mountCgroups(opts.Kind) },
		mountScratch,
		func() error { return mountDisk(cmp.Or(opts.DiskSize, DefaultDiskSize)) },
		mountDev,
		maskSysctls,
		func() error { return mount("", "/", "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_RDONLY, "") },
		// Kubelet and containerd share mounts with the containers.
		func() error { return mount("", "/", "", unix.MS_REC|unix.MS_SHARED, "") },
		func() error { return unix.Sethostname([]byte(Name)) },
	} {
		if err := step(); err != nil {
			return 1, err
		}
	}
	child, err := syscall.ForkExec(self, os.Args, &syscall.ProcAttr{
		Env:   append(environment(), stageVariable+"="+stageInside),
		Files: []uintptr{0, 1, 2},
	})
	for err == nil || errors.Is(err, unix.EINTR) {
		var pid int
		var status unix.WaitStatus
		if pid, err = unix.Wait4(-1, &status, 0, nil); pid == child {
			return status.ExitStatus(), nil
		}
	}
	return 1, err
}

func mount(source, target, fstype string, flags uintptr, data string) error {
	if err := unix.Mount(source, target, fstype, flags, data); err != nil {
		return fmt.Errorf("mount %s on %s: %w", source, target, err)
	}
	return nil
}

func mkdirAndMount(source, target, fstype string, flags uintptr, data string) error {
	if err := os.MkdirAll(target, 0o755); err != nil {
		return err
	}
	return mount(source, target, fstype, flags, data)
}

func mountTmpfs(target string) error { return mount("tmpfs", target, "tmpfs", 0, "mode=755") }

// mountCgroups makes the node's own groups the root of every hierarchy.
func mountCgroups(kind Kind) error {
	all, err := hierarchies(kind)
	if err != nil {
		return err
	}
	for dir := range strings.SplitSeq(os.Getenv(CgroupsVariable), "\n") {
		if err := joinCgroup(dir); err != nil {
			return err
		}
	}
	if err := unix.Unshare(unix.CLONE_NEWCGROUP); err != nil {
		return fmt.Errorf("unshare the cgroup namespace: %w", err)
	}
	// Detached, not covered: runc and kubelet read the mount table.
	if err := unix.Unmount("/sys", unix.MNT_DETACH); err != nil {
		return fmt.Errorf("unmount /sys: %w", err)
	}
	if err := mount("sysfs", "/sys", "sysfs", 0, ""); err != nil {
		return err
	}
	// On a cloud's machine, the agent would otherwise ask the real metadata address.
	if _, err := os.Stat(dmiClass); err == nil {
		if err := mountTmpfs(dmiClass); err != nil {
			return err
		}
	}
	if all[0].controllers == "" {
		if err := mount("cgroup2", cgroup.Mountpoint, "cgroup2", 0, ""); err != nil {
			return err
		}
		return delegate(cgroup.Mountpoint)
	}
	err = mountTmpfs(cgroup.Mountpoint)
	for _, h := range all {
		err = errors.Join(err, mkdirAndMount("cgroup", h.mountpoint, "cgroup", 0, h.controllers))
		if name := filepath.Base(h.mountpoint); strings.Contains(name, ",") {
			for controller := range strings.SplitSeq(name, ",") {
				err = errors.Join(err, os.Symlink(name, filepath.Join(cgroup.Mountpoint, controller)))
			}
		}
	}
	return err
}

// mountScratch covers every place that the daemons write to, so that they run
// with their default paths and see nothing of the machine's own.
func mountScratch() error {
	for _, dir := range []string{"/run", "/var/lib", "/var/log", "/proc/driver"} {
		for _, needed := range []string{cacheDir(), sourceDir()} {
			if strings.HasPrefix(needed, dir+"/") {
				return fmt.Errorf("the node covers %s, so it cannot use %s; move that", dir, needed)
			}
		}
		if err := mountTmpfs(dir); err != nil {
			return err
		}
	}
	upper, work := workDir+"/etc/upper", workDir+"/etc/work"
	err := errors.Join(os.MkdirAll(upper, 0o755), os.MkdirAll(work, 0o755))
	if err != nil {
		return err
	}
	if err := mount("overlay", "/etc", "overlay", 0, "lowerdir=/etc,upperdir="+upper+",workdir="+work); err != nil {
		return err
	}
	for _, name := range []string{"gpuguard", "cdi", "nvidia-container-runtime", "nvidia-container-toolkit", "containerd", "docker", "cni", "nri", "resolv.conf", "hosts"} {
		err = errors.Join(err, os.RemoveAll("/etc/"+name))
	}
	return errors.Join(err,
		WriteFile("/etc/resolv.conf", "nameserver 127.0.0.1\n"),
		WriteFile("/etc/hosts", "127.0.0.1 localhost "+Name+"\n"),
	)
}

// mountDev makes a /dev in which the simulated GPUs do not reach the machine.
func mountDev() error {
	var disk unix.Stat_t
	if err := unix.Stat(diskMount, &disk); err != nil {
		return err
	}
	err := mountTmpfs("/dev")
	if err != nil {
		return err
	}
	for name, device := range map[string][2]uint32{
		"null": {1, 3}, "zero": {1, 5}, "full": {1, 7}, "random": {1, 8}, "urandom": {1, 9}, "kmsg": {1, 11}, "tty": {5, 0},
	} {
		err = errors.Join(err, makeCharDevice("/dev/"+name, device[0], device[1]))
	}
	return errors.Join(err,
		unix.Mknod(fmt.Sprintf("/dev/loop%d", unix.Minor(disk.Dev)), unix.S_IFBLK|0o600, int(disk.Dev)),
		mkdirAndMount("devpts", "/dev/pts", "devpts", 0, "newinstance,ptmxmode=0666"),
		mkdirAndMount("tmpfs", "/dev/shm", "tmpfs", 0, ""),
		os.Symlink("pts/ptmx", "/dev/ptmx"),
		os.Symlink("/proc/self/fd", "/dev/fd"),
	)
}

func makeCharDevice(path string, major, minor uint32) error {
	return errors.Join(unix.Mknod(path, unix.S_IFCHR, int(unix.Mkdev(major, minor))), os.Chmod(path, 0o666))
}

// maskSysctls shows kubelet the values that it would otherwise set for the whole machine.
func maskSysctls() error {
	for name, value := range map[string]string{
		"vm/overcommit_memory":      "1",
		"vm/panic_on_oom":           "0",
		"kernel/panic":              "10",
		"kernel/panic_on_oops":      "1",
		"kernel/keys/root_maxkeys":  "1000000",
		"kernel/keys/root_maxbytes": "25000000",
	} {
		standIn := filepath.Join(workDir, "sysctl", name)
		if err := WriteFile(standIn, value+"\n"); err != nil {
			return err
		}
		if err := mount(standIn, "/proc/sys/"+name, "", unix.MS_BIND, ""); err != nil {
			return err
		}
	}
	return nil
}
