package node

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/containerd/cgroups/v3"
	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/gpuguard/gpuguard/internal/cgroup"
)

const (
	// CgroupsVariable is an environment variable of the node's PID 1. It lists the node's cgroups, one per line.
	CgroupsVariable = "GPUGUARD_NODE_CGROUPS"

	// cgroupPrefix starts the directory name of every cgroup that is created for a node.
	cgroupPrefix = "gpuguard-node-"
	// scopeVariable is set in a launcher that [enterDelegatedScope] has started in a systemd scope.
	scopeVariable = "GPUGUARD_NODE_SCOPE"
	// cgroupRemoveTimeout limits the retries of a removal. A cgroup stays busy briefly after its last process has exited.
	cgroupRemoveTimeout = 20 * time.Second
)

// hierarchy is a mounted cgroup hierarchy.
type hierarchy struct {
	mountpoint string
	// controllers is the mount option that selects a v1 hierarchy, such as "cpu,cpuacct". It is empty for v2.
	controllers string
	// ownCgroup is the directory of this process's cgroup in the hierarchy.
	ownCgroup string
}

// hierarchies lists the cgroup hierarchies that a node of the given kind runs on.
func hierarchies(kind Kind) ([]hierarchy, error) {
	v1Paths, v2Path, err := cgroups.ParseCgroupFileUnified("/proc/self/cgroup")
	if err != nil {
		return nil, err
	}
	fsType := "cgroup"
	if kind == CgroupV2 || cgroup.Unified() {
		fsType = "cgroup2"
	}
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(cgroup.Mountpoint))
	if err != nil {
		return nil, err
	}

	var found []hierarchy
	for _, mount := range mounts {
		if mount.FSType != fsType {
			continue
		}
		ownPath := v2Path
		var controllers []string
		for option := range strings.SplitSeq(mount.VFSOptions, ",") {
			if path, isController := v1Paths[option]; isController && fsType == "cgroup" {
				ownPath = path
				controllers = append(controllers, option)
			}
		}
		found = append(found, hierarchy{
			mountpoint:  mount.Mountpoint,
			controllers: strings.Join(controllers, ","),
			ownCgroup:   filepath.Join(mount.Mountpoint, strings.TrimPrefix(ownPath, mount.Root)),
		})
	}
	if len(found) == 0 {
		return nil, fmt.Errorf("%w: no %s filesystem under %s", ErrMissing, fsType, cgroup.Mountpoint)
	}
	return found, nil
}

// enterDelegatedScope replaces this process with a copy that runs in a delegated systemd scope. On cgroup v2, that
// gives kubelet its controllers without any change to the host's cgroups. It does nothing if no scope is needed.
func enterDelegatedScope(kind Kind) error {
	if kind != Kubernetes || !cgroup.Unified() || os.Getenv(scopeVariable) != "" {
		return nil
	}
	systemdRun, lookErr := exec.LookPath("systemd-run")
	// This directory exists only on a host that systemd booted.
	_, statErr := os.Stat("/run/systemd/system")
	if lookErr != nil || statErr != nil {
		return fmt.Errorf("%w: on cgroup v2, kubelet needs controllers delegated by systemd", ErrMissing)
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	args := []string{
		systemdRun, "--scope", "--quiet", "--collect", "--property=Delegate=yes", "--property=TasksMax=infinity", self,
	}
	args = append(args, os.Args[1:]...)
	return syscall.Exec(systemdRun, args, append(os.Environ(), scopeVariable+"=1"))
}

// nodeCgroups holds the open directories of a node's cgroups, one per hierarchy.
//
// The launcher holds an exclusive flock on each directory until it has removed the cgroup. The lock tells
// [removeStaleCgroups] in other launchers that the cgroup is in use. See [makeCgroup] for the lock order.
type nodeCgroups []*os.File

// makeCgroups creates the node's cgroup in each hierarchy. If it fails, it still returns the cgroups that it has
// created, so that the caller can remove them.
func makeCgroups(kind Kind) (nodeCgroups, error) {
	all, err := hierarchies(kind)
	if err != nil {
		return nil, err
	}
	var groups nodeCgroups
	for _, h := range all {
		if os.Getenv(scopeVariable) != "" {
			if err := delegate(h.ownCgroup); err != nil {
				return groups, err
			}
		}
		group, err := makeCgroup(h)
		if group != nil {
			groups = append(groups, group)
		}
		if err != nil {
			return groups, err
		}
	}
	return groups, nil
}

// makeCgroup creates and locks a cgroup below this process's cgroup. It can return both a cgroup and an error.
//
// The flock on the parent is taken before the flock on any child, and is held while stale cgroups are removed, which
// can be slow. It keeps another launcher from removing the new cgroup before that is locked.
func makeCgroup(h hierarchy) (*os.File, error) {
	parent, err := lockDir(h.ownCgroup, unix.LOCK_EX)
	if err != nil {
		return nil, err
	}
	defer parent.Close()
	removeStaleCgroups(h.ownCgroup)

	path, err := os.MkdirTemp(h.ownCgroup, cgroupPrefix)
	if err != nil {
		return nil, fmt.Errorf("%w: cannot make a cgroup: %w", ErrMissing, err)
	}
	group, err := lockDir(path, unix.LOCK_EX)
	if err != nil {
		return nil, err
	}
	if h.controllers == "" {
		return group, nil
	}
	return group, copyCpuset(h.ownCgroup, path)
}

// copyCpuset gives a v1 cgroup the CPUs and memory nodes of its parent. A v1 cpuset accepts no process without them.
func copyCpuset(parent, child string) error {
	for _, name := range []string{"cpuset.cpus", "cpuset.mems"} {
		value, err := os.ReadFile(filepath.Join(parent, name))
		if err != nil {
			// Only the cpuset hierarchy has these files.
			continue
		}
		if err := os.WriteFile(filepath.Join(child, name), value, 0); err != nil {
			return err
		}
	}
	return nil
}

// delegate enables every controller for the children of a v2 cgroup. It first moves this process to a leaf cgroup,
// because a v2 cgroup that has processes cannot enable controllers for its children.
func delegate(dir string) error {
	leaf := filepath.Join(dir, "supervisor")
	if err := os.Mkdir(leaf, 0o755); err != nil {
		return err
	}
	if err := joinCgroup(leaf); err != nil {
		return err
	}
	return cgroup.Group{Path: dir, Unified: true}.EnableControllers()
}

// joinCgroup moves this process into a cgroup.
func joinCgroup(dir string) error {
	return os.WriteFile(filepath.Join(dir, "cgroup.procs"), []byte("0"), 0)
}

// lockDir opens a directory and calls flock on it. Closing the file releases the lock.
func lockDir(path string, how int) (*os.File, error) {
	dir, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(dir.Fd()), how); err != nil {
		return nil, errors.Join(err, dir.Close())
	}
	return dir, nil
}

// removeStaleCgroups removes the node cgroups that no launcher has locked. A launcher that is killed with SIGKILL
// leaves such empty cgroups behind. The caller holds the flock on parent.
func removeStaleCgroups(parent string) {
	paths, _ := filepath.Glob(filepath.Join(parent, cgroupPrefix+"*"))
	for _, path := range paths {
		stale, err := lockDir(path, unix.LOCK_EX|unix.LOCK_NB)
		if err != nil {
			continue
		}
		_ = nodeCgroups{stale}.remove()
	}
}

func (groups nodeCgroups) paths() (paths []string) {
	for _, group := range groups {
		paths = append(paths, group.Name())
	}
	return paths
}

// subgroups lists the cgroups and all their descendants, with children before their parents.
func (groups nodeCgroups) subgroups() (dirs []string) {
	for _, root := range groups.paths() {
		_ = filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
			if err == nil && entry.IsDir() {
				dirs = append(dirs, path)
			}
			return nil
		})
	}
	slices.Reverse(dirs)
	return dirs
}

// thaw unfreezes paused containers so that they can exit. On cgroup v1, SIGKILL does not end a frozen process.
func (groups nodeCgroups) thaw() {
	for _, dir := range groups.subgroups() {
		// Only the freezer hierarchy has this file.
		_ = os.WriteFile(filepath.Join(dir, "freezer.state"), []byte("THAWED"), 0)
	}
}

// remove removes the cgroups with their descendants, and releases the locks.
func (groups nodeCgroups) remove() error {
	groups.thaw()
	err := Eventually(context.Background(), cgroupRemoveTimeout, "the node's cgroups to empty", func() error {
		for _, dir := range groups.subgroups() {
			if err := os.Remove(dir); err != nil {
				return err
			}
		}
		return nil
	})
	for _, group := range groups {
		err = errors.Join(err, group.Close())
	}
	return err
}
