package cgroup

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

// PodsMemory returns the limit of the cgroup that holds all pods, and what
// their working set leaves of it. Both are 0 where there is no such limit.
func PodsMemory() (limit, available int64) {
	root, limitFile, usageFile, inactiveKey := Mountpoint, "memory.max", "memory.current", "inactive_file"
	if !Unified() {
		root, limitFile, usageFile, inactiveKey = Mountpoint+"/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"
	}
	for _, name := range []string{"kubepods.slice", "kubepods"} {
		dir := filepath.Join(root, name)
		if limit := readNumber(dir, limitFile, ""); limit > 0 {
			return limit, limit - readNumber(dir, usageFile, "") + readNumber(dir, "memory.stat", inactiveKey+" ")
		}
	}
	return 0, 0
}

// readNumber returns the number after a prefix in a cgroup's file, or 0.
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
