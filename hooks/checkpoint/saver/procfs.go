package saver

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/gpuguard/gpuguard/internal/config"
)

const (
	// maxArgsSize is enough of a command line to find a script's name in.
	maxArgsSize = 4096
	// argsTimeout is for all of a container's command lines together. Reading a
	// command line blocks for as long as its process is stuck in a driver or on NFS.
	argsTimeout = 250 * time.Millisecond
	// maxEntries limits the file descriptors and the threads that are examined for each process.
	maxEntries = 512
	// forkNoExec is the kernel's PF_FORKNOEXEC, in the flags of /proc/PID/stat.
	forkNoExec = 0x40
)

// The indexes of the fields of /proc/PID/stat that follow the name of the process.
const (
	statState     = 0
	statFlags     = 6
	statStartTime = 19
)

// Group lists the processes of a container.
type Group interface {
	PIDs() ([]int, error)
}

// Find reads a container's processes, and chooses the processes that get the checkpoint signal.
func Find(group Group, mainPID int, target config.Target, signal syscall.Signal) (Choice, error) {
	pids, err := group.PIDs()
	if err != nil {
		return Choice{}, err
	}
	slices.Sort(pids)
	var t tree
	for _, pid := range slices.Compact(pids) {
		p, err := readProcess(pid)
		if err != nil || p.zombie {
			// The process has exited.
			continue
		}
		if p.catches(signal) {
			p.forked = statField(pid, statFlags)&forkNoExec != 0
			p.HasGPU = hasGPUOpen(pid)
		}
		t.processes = append(t.processes, p)
		if pid == mainPID {
			t.main = p
		}
	}

	switch {
	case target.Mode == config.TargetName:
		t.addArgs(signal)
	case target.Mode == config.TargetAuto && t.needsActivity(signal):
		t.addActivity(signal)
	}
	return t.choose(target, signal), nil
}

func readProcess(pid int) (Process, error) {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	if err != nil {
		return Process{}, err
	}
	executable, _ := os.Readlink(fmt.Sprintf("/proc/%d/exe", pid))
	p := Process{PID: pid, program: path.Base(executable)}
	for line := range strings.Lines(string(status)) {
		key, value, _ := strings.Cut(line, ":")
		value = strings.TrimSpace(value)
		switch key {
		case "Name":
			p.Name = value
		case "State":
			p.zombie = strings.HasPrefix(value, "Z")
		case "Threads":
			// The first thread is a zombie from its own exit until the last thread exits.
			p.zombie = p.zombie && value == "1"
		case "PPid":
			p.parent, _ = strconv.Atoi(value)
		case "SigCgt":
			p.caught, _ = strconv.ParseUint(value, 16, 64)
		}
	}
	return p, nil
}

// statText returns a field of /proc/PID/stat, or "" if the process has exited.
func statText(pid, index int) string {
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	// The name is in parentheses, and can contain any character.
	fields := strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:]))
	if index >= len(fields) {
		return ""
	}
	return fields[index]
}

func statField(pid, index int) int64 {
	value, _ := strconv.ParseInt(statText(pid, index), 10, 64)
	return value
}

// gpuDevice matches the device nodes that a process opens to use a GPU.
// It is compiled on first use, so that the start of a shim does not pay for it.
var gpuDevice = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`/dev/nvidia(\d+|-uvm)$`) })

// hasGPUOpen reads only the names of the open files. A stat could block on a network filesystem.
func hasGPUOpen(pid int) bool {
	dir := fmt.Sprintf("/proc/%d/fd/", pid)
	return slices.ContainsFunc(firstEntries(dir), func(fd string) bool {
		target, _ := os.Readlink(dir + fd)
		return gpuDevice().MatchString(target)
	})
}

func firstEntries(dir string) []string {
	file, err := os.Open(dir)
	if err != nil {
		return nil
	}
	defer file.Close()
	names, _ := file.Readdirnames(maxEntries)
	return names
}

// Alive reports whether a process exists and has not exited.
func Alive(pid int) bool {
	p, err := readProcess(pid)
	return err == nil && !p.zombie
}

// ReactsTo reports whether a signal to a container's main process has any effect.
func ReactsTo(mainPID int, signal syscall.Signal) bool {
	main, _ := readProcess(mainPID)
	return main.reactsTo(signal)
}

// addArgs reads the command lines of the processes that catch the signal, as far as that is possible within argsTimeout.
func (t tree) addArgs(signal syscall.Signal) {
	ctx, cancel := context.WithTimeout(context.Background(), argsTimeout)
	defer cancel()
	results := map[int]chan []string{}
	for i, p := range t.processes {
		if p.catches(signal) {
			result := make(chan []string, 1)
			results[i] = result
			go func() { result <- readArgs(p.PID) }()
		}
	}
	for i, result := range results {
		select {
		case <-ctx.Done():
		case t.processes[i].args = <-result:
		}
		// If both cases were ready, select may have chosen the timeout.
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
