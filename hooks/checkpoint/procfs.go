package checkpoint

import (
	"context"
	"fmt"
	"io"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/gpuguard/gpuguard/internal/cgroup"
)

const (
	// maxArgsSize is enough of a command line to find a script's name in.
	maxArgsSize = 4096
	// argsTimeout is for all of a container's command lines together. Reading
	// one blocks for as long as its process is stuck in a driver or on NFS.
	argsTimeout = 250 * time.Millisecond
)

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
	executable, _ := os.Readlink(fmt.Sprintf("/proc/%d/exe", pid))
	p := process{pid: pid, program: path.Base(executable)}
	for line := range strings.Lines(string(status)) {
		key, value, _ := strings.Cut(line, ":")
		switch value = strings.TrimSpace(value); key {
		case "Name":
			p.name = value
		case "State":
			p.zombie = strings.HasPrefix(value, "Z")
		case "PPid":
			p.parent, _ = strconv.Atoi(value)
		case "SigCgt":
			p.caught, _ = strconv.ParseUint(value, 16, 64)
		}
	}
	return p, nil
}

func isAlive(p process) bool {
	current, err := readProcess(p.pid)
	return err == nil && !current.zombie
}

// addArgs fills in the command lines of the processes that catch a signal, as
// far as they can be had in time.
func (t tree) addArgs(signal syscall.Signal) {
	ctx, cancel := context.WithTimeout(context.Background(), argsTimeout)
	defer cancel()
	results := map[int]chan []string{}
	for i, p := range t.processes {
		if p.catches(signal) {
			result := make(chan []string, 1)
			results[i] = result
			go func() { result <- readArgs(p.pid) }()
		}
	}
	for i, result := range results {
		select {
		case <-ctx.Done():
		case t.processes[i].args = <-result:
		}
		if len(result) > 0 {
			t.processes[i].args = <-result
		}
	}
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
