package checkpoint

import (
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/gpuguard/gpuguard/internal/cgroup"
)

// maxArgsSize is enough of a command line to find a script's name in.
const maxArgsSize = 4096

// readTree lists a container's processes, those of nested containers too.
func readTree(group cgroup.Group, mainPID int) (tree, error) {
	pids, err := group.PIDs()
	if err != nil {
		return tree{}, err
	}
	slices.Sort(pids)
	var t tree
	for _, pid := range slices.Compact(pids) {
		// A process that cannot be read has exited.
		if p, err := readProcess(pid); err == nil {
			p.args = readArgs(pid)
			t.processes = append(t.processes, p)
			if pid == mainPID {
				t.main = p
			}
		}
	}
	return t, nil
}

func readProcess(pid int) (process, error) {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	if err != nil {
		return process{}, err
	}
	p := process{pid: pid}
	for line := range strings.Lines(string(status)) {
		key, value, _ := strings.Cut(line, ":")
		switch value = strings.TrimSpace(value); key {
		case "Name":
			p.name = value
		case "PPid":
			p.parent, _ = strconv.Atoi(value)
		case "SigCgt":
			p.caught, _ = strconv.ParseUint(value, 16, 64)
		}
	}
	return p, nil
}

func readArgs(pid int) []string {
	file, err := os.Open(fmt.Sprintf("/proc/%d/cmdline", pid))
	if err != nil {
		return nil
	}
	defer file.Close()
	cmdline, _ := io.ReadAll(io.LimitReader(file, maxArgsSize))
	return strings.FieldsFunc(string(cmdline), func(r rune) bool { return r == 0 })
}

// signalAll signals the processes together, and returns those that it reached.
// It pins each with a pidfd and then checks that it is still in the cgroup, so
// a recycled PID can never carry the signal out of the container.
func signalAll(group cgroup.Group, chosen []process, signal syscall.Signal) ([]process, error) {
	handles := make([]*os.Process, len(chosen))
	for i, p := range chosen {
		handle, err := os.FindProcess(p.pid)
		if err != nil {
			return nil, err
		}
		defer func() { _ = handle.Release() }()
		handles[i] = handle
	}
	inside, err := group.PIDs()
	if err != nil {
		return nil, err
	}
	var reached []process
	for i, p := range chosen {
		if slices.Contains(inside, p.pid) && handles[i].Signal(signal) == nil {
			reached = append(reached, p)
		}
	}
	return reached, nil
}
