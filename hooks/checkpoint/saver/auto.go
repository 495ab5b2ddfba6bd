package saver

import (
	"slices"
	"syscall"
)

// This file is checkpoint-target "auto". Where a process and its descendant both catch the signal, the
// evidence is, strongest first: which has a GPU open; whether the descendant is a fork or another program;
// and which uses the processor.

const (
	reasonCatches  = "it catches the signal"
	reasonGPU      = "it catches the signal and has a GPU open"
	reasonBusy     = "it catches the signal and uses the processor"
	reasonFork     = "it is a fork of a process that catches the signal, such as a data loader's worker"
	reasonLauncher = "it has started another program that catches the signal, so it is a launcher"
	reasonHelper   = "it was started by a process that does the work"
	reasonIdle     = "its launcher has started another process that does the work"
	reasonShell    = "it is a shell, and a process below it catches the signal"
	reasonExec     = "it was started by an exec, and the container's own processes do the work"
	reasonKeeper   = "it only keeps the container running for a process that was started by an exec"
)

type autoChooser struct {
	tree   tree
	signal syscall.Signal
	// passedOver receives the reason for each process that is not chosen, by PID.
	passedOver map[int]string
}

func (a autoChooser) choose() []Process {
	ownRoots, execRoots := a.tree.roots()
	own, execs := a.inBranches(ownRoots), a.inBranches(execRoots)
	if len(own) == 0 || len(execs) == 0 {
		return append(own, execs...)
	}

	// An exec can be a CI step, but also a probe, a hook or somebody's debugger.
	ownWorks := slices.ContainsFunc(own, Process.working)
	ownMayBeKeeper := !ownWorks && all(own, func(p Process) bool { return p.isShell() || p.catchesEverything() })
	execs = a.keep(execs, reasonExec, func(p Process) bool { return p.working() || (ownMayBeKeeper && !p.catchesEverything()) })
	if len(execs) > 0 && !ownWorks && Terminates(a.signal) {
		// The main process would exit, and that would kill the exec. It gets the stop signal after the save.
		a.passOver(own, reasonKeeper)
		return execs
	}
	return append(own, execs...)
}

func (a autoChooser) inBranches(roots []Process) (savers []Process) {
	for _, p := range roots {
		savers = append(savers, a.inBranch(p)...)
	}
	return savers
}

// inBranch returns the savers among p and its descendants.
func (a autoChooser) inBranch(p Process) []Process {
	children := a.tree.children(p)
	reason := p.knownNotToSave(a.signal)
	if p.isKnownLauncher() && p.HasGPU && all(children, func(child Process) bool { return child.forked }) {
		// The process only has the name of a launcher.
		reason = ""
	}
	if !p.catches(a.signal) || reason != "" {
		a.passedOver[p.PID] = reason
		return a.inBranches(children)
	}

	if p.isShell() {
		// A shell runs its trap only when its foreground child has ended.
		below := a.inBranches(children)
		if !allMayIgnore(below, a.signal) {
			a.passedOver[p.PID] = reasonShell
			return below
		}
		return append(below, chosen(p))
	}
	return a.parentOrDescendants(p, a.belowSaver(p))
}

// belowSaver returns the savers among the descendants of p, which catches the signal. It passes over the forks of p.
func (a autoChooser) belowSaver(p Process) (savers []Process) {
	for _, child := range a.tree.children(p) {
		openedGPU := child.HasGPU && !p.HasGPU
		if child.forked && child.program == p.program && !openedGPU {
			a.passedOver[child.PID] = reasonFork
			savers = append(savers, a.belowSaver(child)...)
		} else {
			savers = append(savers, a.inBranch(child)...)
		}
	}
	return savers
}

// parentOrDescendants decides between p and the savers that were found below p.
func (a autoChooser) parentOrDescendants(p Process, below []Process) []Process {
	usesGPU := func(q Process) bool { return q.HasGPU }
	// A monitor such as nvidia-smi has a GPU open too, but it is another program and is idle.
	isRank := func(q Process) bool { return q.HasGPU && (q.program == p.program || q.busy) }
	// A Go program catches every signal, so its handler does not show that it is more than a helper.
	onlyGoBelow := all(below, Process.catchesEverything)

	var isLauncher bool
	switch {
	case len(below) == 0:
	case p.HasGPU:
		isLauncher = !p.busy && slices.ContainsFunc(below, isRank)
	case slices.ContainsFunc(below, usesGPU):
		isLauncher = true
	case p.busy:
	case allMayIgnore(below, a.signal) && !p.catchesEverything():
		// The signal is harmless to a process that ignores it.
		return append(below, chosen(p))
	case onlyGoBelow:
		isLauncher = p.waiting || slices.ContainsFunc(below, Process.working)
	default:
		isLauncher = true
	}

	if isLauncher {
		a.passedOver[p.PID] = reasonLauncher
		return a.workersOfLauncher(below)
	}
	// The first rank of some trainers starts the other ranks.
	return append([]Process{chosen(p)}, a.keep(below, reasonHelper, isRank)...)
}

// workersOfLauncher drops the daemons that a launcher has started beside its workers, because the exit of such a
// daemon can make the launcher kill the workers. A process with the same name as a worker is kept, even if it is idle.
func (a autoChooser) workersOfLauncher(started []Process) []Process {
	for _, isWorker := range []func(Process) bool{
		func(p Process) bool { return p.HasGPU },
		Process.isRayTask,
		func(p Process) bool { return p.busy },
	} {
		workers := filter(started, isWorker)
		if len(workers) == 0 {
			continue
		}
		return a.keep(started, reasonIdle, func(p Process) bool {
			return slices.ContainsFunc(workers, func(worker Process) bool { return worker.Name == p.Name && worker.program == p.program })
		})
	}
	return started
}

// keep returns the processes that pass the test, and passes over the other processes for the given reason.
func (a autoChooser) keep(processes []Process, reason string, test func(Process) bool) []Process {
	a.passOver(filter(processes, func(p Process) bool { return !test(p) }), reason)
	return filter(processes, test)
}

func (a autoChooser) passOver(processes []Process, reason string) {
	for _, p := range processes {
		a.passedOver[p.PID] = reason
	}
}

// chosen returns p with the strongest evidence that it is a saver.
func chosen(p Process) Process {
	switch {
	case p.HasGPU:
		return p.withReason(reasonGPU)
	case p.busy:
		return p.withReason(reasonBusy)
	default:
		return p.withReason(reasonCatches)
	}
}

// needsActivity reports whether the choice can depend on which processes are busy or waiting.
// Measuring that takes time, which a container with an obvious saver is spared.
func (t tree) needsActivity(signal syscall.Signal) bool {
	isCandidate := func(p Process) bool { return p.catches(signal) && p.knownNotToSave(signal) == "" }
	_, execRoots := t.roots()
	candidates := filter(t.processes, isCandidate)
	return len(candidates) > 1 && slices.ContainsFunc(candidates, func(p Process) bool {
		ancestors := t.ancestors(p)
		root := p
		if len(ancestors) > 0 {
			root = ancestors[len(ancestors)-1]
		}
		inExec := slices.ContainsFunc(execRoots, func(exec Process) bool { return exec.PID == root.PID })
		belowCandidate := slices.ContainsFunc(ancestors, func(above Process) bool { return isCandidate(above) && !above.isShell() })
		return inExec || (belowCandidate && !p.forked)
	})
}
