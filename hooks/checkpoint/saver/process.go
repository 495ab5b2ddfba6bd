// Package saver finds the processes of a container that save its checkpoint, and signals them.
//
// The choice (choose.go and auto.go) is a pure function of what /proc shows about the processes.
package saver

import (
	"slices"
	"syscall"
)

// Process is one process of a container.
type Process struct {
	// PID is in the host's PID namespace.
	PID int
	// Name is the kernel's name for the process, which has at most 15 bytes.
	Name string
	// HasGPU is true if the process has a GPU open. It is read only for a process that catches the signal.
	HasGPU bool
	// Reason says why the process gets the signal, or why not. It is set in a [Choice].
	Reason string

	parent int
	// program is the name of the executable. For a script, it is the name of the interpreter.
	program string
	zombie  bool
	// caught has bit n-1 set if the process has a handler for signal n.
	caught uint64
	// forked is true if the process has not called exec since it was forked.
	forked bool

	// The fields below are read only if the choice depends on them.
	args []string
	// busy is true if the process uses a large share of a processor.
	busy bool
	// waiting is true if a thread of the process is waiting for a child to exit.
	waiting bool
}

func (p Process) catches(signal syscall.Signal) bool { return p.caught&(1<<(signal-1)) != 0 }

// reactsTo reports whether a signal to a container's main process has any effect.
// An init wrapper waits for signals without a handler.
func (p Process) reactsTo(signal syscall.Signal) bool { return p.catches(signal) || p.isInitWrapper() }

// catchesEverything reports whether the process has handlers that its author did not ask for, as every Go program has.
func (p Process) catchesEverything() bool {
	const lastSignal = 64
	return p.catches(lastSignal) && p.catches(syscall.SIGSEGV)
}

// MayIgnore reports whether the process may drop a signal that it catches. Go's runtime
// drops every signal that the program has not asked for, except the requests to terminate.
func (p Process) MayIgnore(signal syscall.Signal) bool {
	return p.catchesEverything() && !Terminates(signal)
}

// Terminates reports whether most programs that catch the signal take it as a request to exit.
func Terminates(signal syscall.Signal) bool {
	return slices.Contains([]syscall.Signal{syscall.SIGHUP, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGTERM}, signal)
}

func (p Process) working() bool { return p.HasGPU || p.busy || p.isRayTask() }

func (p Process) withReason(reason string) Process {
	p.Reason = reason
	return p
}

// tree is the processes of one container, including the processes of nested containers.
type tree struct {
	processes []Process
	// main is the container's first process. Its parent is the shim.
	main Process
}

func (t tree) children(parent Process) []Process {
	return filter(t.processes, func(p Process) bool { return p.parent == parent.PID && p.PID != t.main.PID })
}

// ancestors returns the ancestors of p in the container, starting with its parent.
func (t tree) ancestors(p Process) (ancestors []Process) {
	// The limit ends the walk if recycled PIDs have made a loop.
	for len(ancestors) < len(t.processes) && p.PID != t.main.PID {
		i := slices.IndexFunc(t.processes, func(other Process) bool { return other.PID == p.parent })
		if i < 0 {
			break
		}
		p = t.processes[i]
		ancestors = append(ancestors, p)
	}
	return ancestors
}

// roots returns the processes whose parent is outside the container. execs has the processes that were started by
// an exec, which are the shim's other children. own has the main process, and orphans that the pause process has adopted.
func (t tree) roots() (own, execs []Process) {
	inside := map[int]bool{}
	for _, p := range t.processes {
		inside[p.PID] = true
	}
	for _, p := range t.processes {
		switch {
		case p.PID == t.main.PID:
			own = append(own, p)
		case inside[p.parent]:
		case p.parent == t.main.parent:
			execs = append(execs, p)
		default:
			own = append(own, p)
		}
	}
	return own, execs
}

func filter(processes []Process, keep func(Process) bool) []Process {
	return slices.DeleteFunc(slices.Clone(processes), func(p Process) bool { return !keep(p) })
}

func all(processes []Process, test func(Process) bool) bool {
	return !slices.ContainsFunc(processes, func(p Process) bool { return !test(p) })
}

func withReason(processes []Process, reason string) (result []Process) {
	for _, p := range processes {
		result = append(result, p.withReason(reason))
	}
	return result
}
