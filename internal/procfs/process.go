// Package procfs inspects the node's own daemons, such as kubelet and containerd.
package procfs

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	promprocfs "github.com/prometheus/procfs"

	"github.com/gpuguard/gpuguard/internal/clock"
)

const (
	// nameLength is the number of bytes of a program's name that the kernel keeps.
	nameLength = 15
	// clockTick is the unit of the times in /proc/PID/stat.
	clockTick = 10 * time.Millisecond
)

var defaultFS = sync.OnceValues(promprocfs.NewDefaultFS)

// Process is a process ID. The methods that return no error return
// an empty value if the process cannot be read, for example after its exit.
type Process int

// Named lists the host's processes that have one of the given names.
func Named(names ...string) []Process {
	procs, _ := promprocfs.AllProcs()
	var found []Process
	for _, proc := range procs {
		comm, _ := proc.Comm()
		matchesComm := func(name string) bool { return name[:min(len(name), nameLength)] == comm }
		process := Process(proc.PID)
		if slices.ContainsFunc(names, matchesComm) && process.isHostProcess() {
			found = append(found, process)
		}
	}
	slices.Sort(found)
	return found
}

// isHostProcess reports whether the process runs as root in the host's root directory.
// That excludes the daemons that CI pods run, and a user's process with a daemon's name.
func (p Process) isHostProcess() bool {
	procDir, procErr := os.Stat(p.Dir())
	root, rootErr := os.Stat(filepath.Join(p.Dir(), "root"))
	hostRoot, hostErr := os.Stat("/")
	if errors.Join(procErr, rootErr, hostErr) != nil {
		return false
	}
	owner, ok := procDir.Sys().(*syscall.Stat_t)
	return ok && owner.Uid == 0 && os.SameFile(root, hostRoot)
}

// read calls one of prometheus/procfs's methods on the process.
func read[T any](p Process, method func(promprocfs.Proc) (T, error)) (T, error) {
	var zero T
	fs, err := defaultFS()
	if err != nil {
		return zero, err
	}
	proc, err := fs.Proc(int(p))
	if err != nil {
		return zero, err
	}
	return method(proc)
}

// readLink is [read] for the methods that return an empty path after the process has exited.
func readLink(p Process, method func(promprocfs.Proc) (string, error)) (string, error) {
	path, err := read(p, method)
	if err == nil && path == "" {
		return "", fmt.Errorf("process %d has exited: %w", p, os.ErrNotExist)
	}
	return path, err
}

// Dir returns the process's directory in /proc.
func (p Process) Dir() string { return "/proc/" + strconv.Itoa(int(p)) }

// Name returns the first 15 bytes of the program's name.
func (p Process) Name() string {
	name, _ := read(p, promprocfs.Proc.Comm)
	return name
}

// Args returns the command line. The result always has at least one element.
func (p Process) Args() []string {
	args, _ := read(p, promprocfs.Proc.CmdLine)
	if len(args) == 0 {
		return []string{""}
	}
	return args
}

// Environ returns the environment that the process was started with.
func (p Process) Environ() (map[string]string, error) {
	entries, err := read(p, promprocfs.Proc.Environ)
	environment := map[string]string{}
	// If a variable is set twice, the first value counts, as it does for getenv(3).
	for _, entry := range slices.Backward(entries) {
		name, value, _ := strings.Cut(entry, "=")
		environment[name] = value
	}
	return environment, err
}

// Getenv returns one variable of [Process.Environ].
func (p Process) Getenv(name string) string {
	environment, _ := p.Environ()
	return environment[name]
}

// Executable returns the path of the binary. An upgrade may have replaced the file since the process started.
func (p Process) Executable() (string, error) {
	path, err := readLink(p, promprocfs.Proc.Executable)
	return strings.TrimSuffix(path, " (deleted)"), err
}

// WorkDir returns the working directory.
func (p Process) WorkDir() (string, error) { return readLink(p, promprocfs.Proc.Cwd) }

// Parent returns the parent process, or 0 if the process has no parent.
func (p Process) Parent() Process {
	stat, _ := read(p, promprocfs.Proc.Stat)
	return Process(stat.PPID)
}

// Age returns the time since the process started, or the system's uptime if the process has exited.
func (p Process) Age() time.Duration {
	stat, _ := read(p, promprocfs.Proc.Stat)
	return clock.Uptime() - time.Duration(stat.Starttime)*clockTick
}
