package nested

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"

	"github.com/gpuguard/gpuguard/internal/cgroup"
)

// leafName is the one that docker:dind's entrypoint moves processes to itself.
const leafName = "init"

// limitFiles are what runtimes size themselves by, and how an OOM kill spreads.
var limitFiles = []string{"cpu.max", "memory.max", "memory.high", "memory.swap.max", "memory.oom.group", "pids.max"}

// MoveToLeafCgroup moves the first process of a created container, which [ConfineCgroups]
// gave a cgroup namespace, out of that namespace's root. A v2 group that has
// both processes and controlled children turns threaded: dockerd can then set
// no memory limit, and runc 1.1 can never again kill or delete the container.
// With the controllers enabled, runc puts execs in the leaf too.
func MoveToLeafCgroup(group cgroup.Group, pid int) error {
	leaf := filepath.Join(group.Path, leafName)
	if err := os.Mkdir(leaf, 0o755); err != nil {
		return err
	}
	if err := os.WriteFile(filepath.Join(leaf, "cgroup.procs"), []byte(strconv.Itoa(pid)), 0); err != nil {
		return err
	}
	if err := group.EnableControllers(); err != nil {
		return err
	}
	return MirrorLimits(group)
}

// MirrorLimits copies the container's limits to its leaf, where a program that
// follows /proc/self/cgroup looks for them. It is due again after each resize.
func MirrorLimits(group cgroup.Group) error {
	var faults error
	for _, name := range limitFiles {
		mirror := filepath.Join(group.Path, leafName, name)
		// The controller may be absent, or the container may have removed the leaf.
		if _, err := os.Stat(mirror); errors.Is(err, fs.ErrNotExist) {
			continue
		}
		limit, err := os.ReadFile(filepath.Join(group.Path, name))
		if err == nil {
			err = os.WriteFile(mirror, limit, 0)
		}
		faults = errors.Join(faults, err)
	}
	return faults
}
