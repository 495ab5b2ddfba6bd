package node

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gpuguard/gpuguard/internal/cgroup"
)

// dmiClass is the sysfs directory from which the agent detects the cloud provider.
const dmiClass = "/sys/class/dmi"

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

// mountOverlay mounts an overlay on dir, so that changes to dir are stored under workDir and do not reach the host.
func mountOverlay(dir string) error {
	upper := workDir + dir + "/upper"
	work := workDir + dir + "/work"
	if err := os.MkdirAll(upper, 0o755); err != nil {
		return err
	}
	if err := os.MkdirAll(work, 0o755); err != nil {
		return err
	}
	return mount("overlay", dir, "overlay", 0, "lowerdir="+dir+",upperdir="+upper+",workdir="+work)
}

// mountCgroups moves this process into the node's cgroups, and mounts a new /sys in which those cgroups are the roots
// of their hierarchies.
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
	if err := replaceSysfs(); err != nil {
		return err
	}

	isV2 := all[0].controllers == ""
	if !isV2 {
		return mountV1Hierarchies(all)
	}
	if err := mount("cgroup2", cgroup.Mountpoint, "cgroup2", 0, ""); err != nil {
		return err
	}
	return delegate(cgroup.Mountpoint)
}

// replaceSysfs replaces the host's /sys, and the mounts below it, with a new sysfs.
func replaceSysfs() error {
	// Mounting over /sys is not enough: runc and kubelet would still find the host's cgroups in the mount table.
	if err := unix.Unmount("/sys", unix.MNT_DETACH); err != nil {
		return fmt.Errorf("unmount /sys: %w", err)
	}
	if err := mount("sysfs", "/sys", "sysfs", 0, ""); err != nil {
		return err
	}
	// Hide the DMI data. On a cloud instance, the agent would otherwise query the real metadata service.
	if _, err := os.Stat(dmiClass); err == nil {
		return mountTmpfs(dmiClass)
	}
	return nil
}

// mountV1Hierarchies mounts each hierarchy at the same path as on the host.
// A hierarchy with several controllers, such as "cpu,cpuacct", also gets a symlink for each controller.
func mountV1Hierarchies(all []hierarchy) error {
	if err := mountTmpfs(cgroup.Mountpoint); err != nil {
		return err
	}
	for _, h := range all {
		if err := mkdirAndMount("cgroup", h.mountpoint, "cgroup", 0, h.controllers); err != nil {
			return err
		}
		name := filepath.Base(h.mountpoint)
		if !strings.Contains(name, ",") {
			continue
		}
		for controller := range strings.SplitSeq(name, ",") {
			if err := os.Symlink(name, filepath.Join(cgroup.Mountpoint, controller)); err != nil {
				return err
			}
		}
	}
	return nil
}

// mountScratch mounts a tmpfs or an overlay on every directory that the daemons write to. The daemons can then use
// their default paths without seeing or changing the host's state.
func mountScratch() error {
	for _, dir := range []string{"/run", "/var/lib", "/var/log", "/proc/driver"} {
		for _, needed := range []string{cacheDir(), sourceDir()} {
			if strings.HasPrefix(needed, dir+"/") {
				return fmt.Errorf("the node mounts a tmpfs on %s, so it cannot use %s; move that directory", dir, needed)
			}
		}
		if err := mountTmpfs(dir); err != nil {
			return err
		}
	}

	if err := mountOverlay("/etc"); err != nil {
		return err
	}
	err := removeAll(
		"/etc/gpuguard",
		"/etc/cdi",
		"/etc/nvidia-container-runtime",
		"/etc/nvidia-container-toolkit",
		"/etc/containerd",
		"/etc/docker",
		"/etc/cni",
		"/etc/nri",
		"/etc/resolv.conf",
		"/etc/hosts",
	)
	if err != nil {
		return err
	}
	if err := WriteFile("/etc/resolv.conf", "nameserver 127.0.0.1\n"); err != nil {
		return err
	}
	return writeHostsFile()
}

func writeHostsFile() error { return WriteFile("/etc/hosts", "127.0.0.1 localhost "+Name+"\n") }

// mountDev gives the node its own /dev, so that the simulated GPUs do not appear on the host.
func mountDev() error {
	var disk unix.Stat_t
	if err := unix.Stat(diskMount, &disk); err != nil {
		return err
	}
	if err := mountTmpfs("/dev"); err != nil {
		return err
	}

	charDevices := map[string]struct{ major, minor uint32 }{
		"null":    {1, 3},
		"zero":    {1, 5},
		"full":    {1, 7},
		"random":  {1, 8},
		"urandom": {1, 9},
		"kmsg":    {1, 11},
		"tty":     {5, 0},
	}
	for name, device := range charDevices {
		if err := makeCharDevice("/dev/"+name, device.major, device.minor); err != nil {
			return err
		}
	}
	loopDevice := fmt.Sprintf("/dev/loop%d", unix.Minor(disk.Dev))
	if err := unix.Mknod(loopDevice, unix.S_IFBLK|0o600, int(disk.Dev)); err != nil {
		return err
	}

	if err := mkdirAndMount("devpts", "/dev/pts", "devpts", 0, "newinstance,ptmxmode=0666"); err != nil {
		return err
	}
	if err := mkdirAndMount("tmpfs", "/dev/shm", "tmpfs", 0, ""); err != nil {
		return err
	}
	if err := os.Symlink("pts/ptmx", "/dev/ptmx"); err != nil {
		return err
	}
	return os.Symlink("/proc/self/fd", "/dev/fd")
}

func makeCharDevice(path string, major, minor uint32) error {
	if err := unix.Mknod(path, unix.S_IFCHR, int(unix.Mkdev(major, minor))); err != nil {
		return err
	}
	return os.Chmod(path, 0o666)
}

// maskSysctls mounts files over the sysctls that kubelet sets when it starts. The files already have the values that
// kubelet wants, so kubelet does not change the sysctls of the whole host.
func maskSysctls() error {
	sysctls := map[string]string{
		"vm/overcommit_memory":      "1",
		"vm/panic_on_oom":           "0",
		"kernel/panic":              "10",
		"kernel/panic_on_oops":      "1",
		"kernel/keys/root_maxkeys":  "1000000",
		"kernel/keys/root_maxbytes": "25000000",
	}
	for name, value := range sysctls {
		file := filepath.Join(workDir, "sysctl", name)
		if err := WriteFile(file, value+"\n"); err != nil {
			return err
		}
		if err := mount(file, "/proc/sys/"+name, "", unix.MS_BIND, ""); err != nil {
			return err
		}
	}
	return nil
}
