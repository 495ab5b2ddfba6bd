package cgroup

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

// memoryFiles has the names that the memory controller uses, which differ between cgroup v1 and v2.
type memoryFiles struct {
	// root is the root directory of the hierarchy.
	root string
	// limit and usage are file names.
	limit string
	usage string
	// inactiveKey is the key in memory.stat for the inactive page cache.
	inactiveKey string
}

func hostMemoryFiles() memoryFiles {
	if Unified() {
		return memoryFiles{
			root:        Mountpoint,
			limit:       "memory.max",
			usage:       "memory.current",
			inactiveKey: "inactive_file",
		}
	}
	return memoryFiles{
		root:        Mountpoint + "/memory",
		limit:       "memory.limit_in_bytes",
		usage:       "memory.usage_in_bytes",
		inactiveKey: "total_inactive_file",
	}
}

// workingSet returns the memory usage of the cgroup in dir, without its inactive page cache.
func (f memoryFiles) workingSet(dir string) int64 {
	return readNumber(dir, f.usage, "") - readNumber(dir, "memory.stat", f.inactiveKey+" ")
}

// PodsMemory returns the memory limit of the cgroup that contains all pods, and the limit minus
// that cgroup's working set. Both are 0 if there is no such cgroup, or if it has no limit on cgroup v2.
// On cgroup v1, the kernel reports a missing limit as a very large number.
func PodsMemory() (limit, available int64) {
	files := hostMemoryFiles()
	for _, name := range []string{"kubepods.slice", "kubepods"} {
		dir := filepath.Join(files.root, name)
		if limit := readNumber(dir, files.limit, ""); limit > 0 {
			return limit, limit - files.workingSet(dir)
		}
	}
	return 0, 0
}

// WorkingSet returns the cgroup's memory usage as kubelet computes it, or 0 if it cannot be read.
func (g Group) WorkingSet() int64 {
	files := hostMemoryFiles()
	dir := g.Path
	// On cgroup v1, g is in the devices hierarchy. The memory hierarchy has a cgroup at the same relative path.
	if relative, inDevices := strings.CutPrefix(dir, Mountpoint+"/devices/"); inDevices && !g.Unified {
		dir = filepath.Join(files.root, relative)
	}
	return files.workingSet(dir)
}

// readNumber returns the number on the first line of a cgroup file that starts with prefix, or 0 if there is none.
func readNumber(dir, file, prefix string) int64 {
	text, _ := os.ReadFile(filepath.Join(dir, file))
	for line := range strings.Lines(string(text)) {
		if value, found := strings.CutPrefix(line, prefix); found {
			number, _ := strconv.ParseInt(strings.TrimSpace(value), 10, 64)
			return number
		}
	}
	return 0
}
