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
	// CgroupsVariable lists a node's cgroups, one a line, in the environment of its PID 1.
	CgroupsVariable = "GPUGUARD_NODE_CGROUPS"

	cgroupPrefix  = "gpuguard-node-"
	scopeVariable = "GPUGUARD_NODE_SCOPE"
)

// hierarchy is a mounted cgroup hierarchy.
type hierarchy struct {
	mountpoint string
	// controllers is the mount option that selects it, and empty for v2.
	controllers string
	// ownCgroup is this process's cgroup in it.
	ownCgroup string
}

// hierarchies lists those that a node of the given kind runs on.
func hierarchies(kind Kind) ([]hierarchy, error) {
	legacy, unified, err := cgroups.ParseCgroupFileUnified("/proc/self/cgroup")
	if err != nil {
		return nil, err
	}
	wanted := "cgroup"
	if kind == CgroupV2 || cgroup.Unified() {
		wanted = "cgroup2"
	}
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(cgroup.Mountpoint))
	if err != nil {
		return nil, err
	}
	var found []hierarchy
	for _, mount := range mounts {
		if mount.FSType != wanted {
			continue
		}
		own, controllers := unified, []string{}
		for option := range strings.SplitSeq(mount.VFSOptions, ",") {
			if path, isController := legacy[option]; isController && wanted == "cgroup" {
				own, controllers = path, append(controllers, option)
			}
		}
		found = append(found, hierarchy{mount.Mountpoint, strings.Join(controllers, ","), filepath.Join(mount.Mountpoint, strings.TrimPrefix(own, mount.Root))})
	}
	if len(found) == 0 {
		return nil, fmt.Errorf("%w: no %s filesystem under %s", ErrMissing, wanted, cgroup.Mountpoint)
	}
	return found, nil
}

// enterDelegatedScope starts the program again in a systemd scope. On cgroup
// v2 that is how to get controllers without touching the machine's own groups.
func enterDelegatedScope(kind Kind) error {
	if kind != Kubernetes || !cgroup.Unified() || os.Getenv(scopeVariable) != "" {
		return nil
	}
	systemdRun, err := exec.LookPath("systemd-run")
	if _, booted := os.Stat("/run/systemd/system"); err != nil || booted != nil {
		return fmt.Errorf("%w: on cgroup v2, kubelet needs controllers delegated by systemd", ErrMissing)
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	args := append([]string{systemdRun, "--scope", "--quiet", "--collect", "--property=Delegate=yes", "--property=TasksMax=infinity", self}, os.Args[1:]...)
	return syscall.Exec(systemdRun, args, append(os.Environ(), scopeVariable+"=1"))
}

// nodeCgroups are a node's cgroups, each locked for as long as it is in use.
type nodeCgroups []*os.File

func makeCgroups(kind Kind) (groups nodeCgroups, err error) {
	all, err := hierarchies(kind)
	if err != nil {
		return nil, err
	}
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

func makeCgroup(h hierarchy) (*os.File, error) {
	// This keeps another node's sweep away until the new group is locked.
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
	// A v1 cpuset takes no process until it has CPUs and memory nodes.
	for _, name := range []string{"cpuset.cpus", "cpuset.mems"} {
		if value, readErr := os.ReadFile(filepath.Join(h.ownCgroup, name)); err == nil && readErr == nil && h.controllers != "" {
			err = os.WriteFile(filepath.Join(path, name), value, 0)
		}
	}
	return group, err
}

// delegate moves this process to a leaf and enables every controller below a
// v2 group, which cannot have both processes and controlled children.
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

func joinCgroup(dir string) error {
	return os.WriteFile(filepath.Join(dir, "cgroup.procs"), []byte("0"), 0)
}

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

// removeStaleCgroups removes the empty groups of nodes whose launcher got SIGKILL.
func removeStaleCgroups(parent string) {
	paths, _ := filepath.Glob(filepath.Join(parent, cgroupPrefix+"*"))
	for _, path := range paths {
		if stale, err := lockDir(path, unix.LOCK_EX|unix.LOCK_NB); err == nil {
			_ = nodeCgroups{stale}.remove()
		}
	}
}

func (groups nodeCgroups) paths() (paths []string) {
	for _, group := range groups {
		paths = append(paths, group.Name())
	}
	return paths
}

// subgroups lists the groups and all below them, children first.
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

// thaw lets paused containers die: on v1 a frozen process ignores SIGKILL.
func (groups nodeCgroups) thaw() {
	for _, dir := range groups.subgroups() {
		// Only one hierarchy has the file.
		_ = os.WriteFile(filepath.Join(dir, "freezer.state"), []byte("THAWED"), 0)
	}
}

func (groups nodeCgroups) remove() error {
	groups.thaw()
	// A group stays busy for a moment after its last process has gone.
	err := Eventually(context.Background(), 20*time.Second, "the node's cgroups to empty", func() error {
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
