package nested

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"

	"github.com/gpuguard/gpuguard/internal/cgroup"
)

// leafName is the name of the leaf cgroup. The entrypoint of docker:dind moves its
// processes to a cgroup of the same name.
const leafName = "init"

// limitFiles are the cgroup files that are copied to the leaf cgroup: the limits that
// language runtimes read to size themselves, and memory.oom.group, which decides
// whether an OOM kill ends all processes of the cgroup.
var limitFiles = []string{"cpu.max", "memory.max", "memory.high", "memory.swap.max", "memory.oom.group", "pids.max"}

// MoveToLeafCgroup moves the init process of a created container from the root of its
// cgroup namespace (see [ConfineCgroups]) to a new leaf cgroup.
//
// A cgroup v2 group that has both processes and children with controllers becomes
// threaded. dockerd then cannot set memory limits, and runc 1.1 can no longer kill or
// delete the container. Once the controllers are enabled, runc also puts execs in the leaf.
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

// MirrorLimits copies the container's limits to its leaf cgroup, because programs read
// their limits from the cgroup that /proc/self/cgroup names. Call it again after each
// resize of the container. It tries to copy every limit, even after an error.
func MirrorLimits(group cgroup.Group) error {
	var errs error
	for _, name := range limitFiles {
		errs = errors.Join(errs, mirrorLimit(group, name))
	}
	return errs
}

func mirrorLimit(group cgroup.Group, name string) error {
	leafFile := filepath.Join(group.Path, leafName, name)
	// The controller may not be available, or the container may have removed the leaf cgroup.
	if _, err := os.Stat(leafFile); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	limit, err := os.ReadFile(filepath.Join(group.Path, name))
	if err != nil {
		return err
	}
	return os.WriteFile(leafFile, limit, 0)
}
