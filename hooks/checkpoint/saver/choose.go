package saver

import (
	"cmp"
	"path"
	"slices"
	"strings"
	"syscall"

	"github.com/gpuguard/gpuguard/internal/config"
)

// Choice divides the processes of a container that catch the checkpoint signal.
type Choice struct {
	// Savers get the signal.
	Savers []Process
	// PassedOver catch the signal, but do not get it.
	PassedOver []Process

	tree   tree
	signal syscall.Signal
}

// choose selects the processes that get the checkpoint signal. It never selects a process that the signal would kill.
func (t tree) choose(target config.Target, signal syscall.Signal) Choice {
	const notTheTarget = "checkpoint-target does not select it"
	choice := Choice{tree: t, signal: signal}
	reasons := map[int]string{}
	switch target.Mode {
	case config.TargetMain:
		if t.main.reactsTo(signal) {
			choice.Savers = []Process{t.main.withReason("it is the container's first process")}
		}
	case config.TargetHandlers:
		for _, p := range t.processes {
			reasons[p.PID] = p.knownNotToSave(signal)
			if p.catches(signal) && reasons[p.PID] == "" {
				choice.Savers = append(choice.Savers, p.withReason(reasonCatches))
			}
		}
	case config.TargetName:
		own, execs := t.roots()
		choice.Savers = withReason(t.topmostMatches(append(own, execs...), signal, target.Pattern), "its name matches checkpoint-target")
	default:
		choice.Savers = autoChooser{tree: t, signal: signal, passedOver: reasons}.choose()
	}

	for _, p := range t.processes {
		if p.catches(signal) && !slices.ContainsFunc(choice.Savers, func(saver Process) bool { return saver.PID == p.PID }) {
			choice.PassedOver = append(choice.PassedOver, p.withReason(cmp.Or(reasons[p.PID], notTheTarget)))
		}
	}
	return choice
}

// topmostMatches returns the first process on each branch that catches the signal and matches the pattern.
// That spares the workers that have inherited a trainer's handler and name.
func (t tree) topmostMatches(level []Process, signal syscall.Signal, pattern string) (chosen []Process) {
	for _, p := range level {
		matches := p.catches(signal) && p.matches(pattern)
		var below []Process
		if !matches || p.isShell() {
			below = t.topmostMatches(t.children(p), signal, pattern)
		}
		if matches && allMayIgnore(below, signal) {
			below = append(below, p)
		}
		chosen = append(chosen, below...)
	}
	return chosen
}

func allMayIgnore(processes []Process, signal syscall.Signal) bool {
	return all(processes, func(p Process) bool { return p.MayIgnore(signal) })
}

// matches compares a pattern with the name of the process, and with the file names among its arguments.
// A launcher has its workers' script among its arguments, so it matches only by its own name.
func (p Process) matches(pattern string) bool {
	words := append([]string{p.Name}, p.args...)
	if p.isKnownLauncher() || p.isLoaderWorker() {
		words = slices.DeleteFunc(words, func(word string) bool { return !slices.Contains(launchers, path.Base(word)) })
	}
	return slices.ContainsFunc(words, func(word string) bool {
		matched, _ := path.Match(pattern, path.Base(word))
		return matched && !strings.HasPrefix(word, "-")
	})
}

// GetsStopSignal reports whether a signal to the container's main process would arrive at p. An init
// wrapper or a launcher passes a signal to its children, and dumb-init passes it to a whole process group.
func (c Choice) GetsStopSignal(p Process) bool {
	main := c.tree.main
	if p.PID == main.PID || main.Name == "dumb-init" {
		return true
	}
	passesSignalsOn := func(ancestor Process) bool {
		isLauncher := ancestor.isKnownLauncher() || (ancestor.catches(c.signal) && !ancestor.isShell() && !ancestor.isContainerTool())
		return isLauncher || ancestor.isInitWrapper()
	}
	ancestors := c.tree.ancestors(p)
	return len(ancestors) > 0 && ancestors[len(ancestors)-1].PID == main.PID && all(ancestors, passesSignalsOn)
}

// InNestedContainer reports whether p was started by a container runtime inside the container.
func (c Choice) InNestedContainer(p Process) bool {
	return slices.ContainsFunc(c.tree.ancestors(p), Process.isContainerTool)
}
