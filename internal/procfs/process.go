// Package procfs looks at the node's own daemons through procfs.
package procfs

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// nameLength is as much of a program's name as the kernel keeps.
const nameLength = 15

// Process is one by its PID. What cannot be read of it, as after its exit, is empty.
type Process int

// Named lists the node's processes that have one of the names.
func Named(names ...string) (found []Process) {
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil {
			continue
		}
		p := Process(pid)
		own := p.Name()
		if slices.ContainsFunc(names, func(name string) bool { return name[:min(len(name), nameLength)] == own }) && p.isOfHost() {
			found = append(found, p)
		}
	}
	return found
}

// isOfHost passes over the daemons that CI jobs run in their pods, and whatever else calls itself one.
func (p Process) isOfHost() bool {
	process, processErr := os.Stat(p.Dir())
	root, rootErr := os.Stat(filepath.Join(p.Dir(), "root"))
	ownRoot, ownErr := os.Stat("/")
	if errors.Join(processErr, rootErr, ownErr) != nil {
		return false
	}
	owner, ok := process.Sys().(*syscall.Stat_t)
	return ok && owner.Uid == 0 && os.SameFile(root, ownRoot)
}

// Dir returns its directory in procfs.
func (p Process) Dir() string { return "/proc/" + strconv.Itoa(int(p)) }

func (p Process) read(name string) string {
	text, _ := os.ReadFile(filepath.Join(p.Dir(), name))
	return string(text)
}

// Name returns the start of its program's name.
func (p Process) Name() string { return strings.TrimSuffix(p.read("comm"), "\n") }

// Args returns its command line, which has at least one element.
func (p Process) Args() []string {
	return strings.Split(strings.TrimRight(p.read("cmdline"), "\x00"), "\x00")
}

// Getenv returns a variable that it was started with.
func (p Process) Getenv(name string) string {
	for variable := range strings.SplitSeq(p.read("environ"), "\x00") {
		if value, found := strings.CutPrefix(variable, name+"="); found {
			return value
		}
	}
	return ""
}

// Program returns the path of its binary, which an upgrade may have replaced since.
func (p Process) Program() (string, error) {
	path, err := os.Readlink(filepath.Join(p.Dir(), "exe"))
	return strings.TrimSuffix(path, " (deleted)"), err
}

// WorkDir returns the directory that its relative paths start from.
func (p Process) WorkDir() (string, error) { return os.Readlink(filepath.Join(p.Dir(), "cwd")) }

// Parent returns 0 for a process that has none.
func (p Process) Parent() Process {
	_, rest, _ := strings.Cut(p.read("status"), "\nPPid:\t")
	line, _, _ := strings.Cut(rest, "\n")
	pid, _ := strconv.Atoi(line)
	return Process(pid)
}

// Age returns how long it has run. That of one that has exited is the machine's.
func (p Process) Age() time.Duration {
	// The start is the 22nd field, in hundredths of a second since the boot. The second can have spaces.
	const startAfterName, tick = 19, 10 * time.Millisecond
	stat, started := p.read("stat"), 0
	if fields := strings.Fields(stat[strings.LastIndexByte(stat, ')')+1:]); len(fields) > startAfterName {
		started, _ = strconv.Atoi(fields[startAfterName])
	}
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &now)
	return time.Duration(now.Nano()) - time.Duration(started)*tick
}
