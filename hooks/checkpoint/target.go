package checkpoint

import (
	"path"
	"slices"
	"strings"
	"syscall"

	"github.com/gpuguard/gpuguard/internal/config"
)

// process is one process of a container.
type process struct {
	pid, parent int
	// name is the kernel's, cut to 15 bytes.
	name string
	// program is the name of its executable: for a script, the interpreter.
	program string
	// args are read only to match a pattern.
	args   []string
	zombie bool
	// caught has bit n-1 set if the process has a handler for signal n.
	caught uint64
}

func (p process) catches(signal syscall.Signal) bool { return p.caught&(1<<(signal-1)) != 0 }

// reactsTo reports whether a signal to a container's main process has any effect.
// Init wrappers wait for signals without a handler.
func (p process) reactsTo(signal syscall.Signal) bool { return p.catches(signal) || p.isInitWrapper() }

// matches looks at the program's name and at those of the files in its arguments.
// A launcher has its workers' script among them, and matches only by its own name.
func (p process) matches(pattern string) bool {
	words := append([]string{p.name}, p.args...)
	if p.isHelper() {
		words = slices.DeleteFunc(words, func(word string) bool { return !slices.Contains(launchers, path.Base(word)) })
	}
	return slices.ContainsFunc(words, func(word string) bool {
		matched, _ := path.Match(pattern, path.Base(word))
		return matched && !strings.HasPrefix(word, "-")
	})
}

// tree is the processes of one container.
type tree struct {
	processes []process
	// main is the container's first process. Its parent is the shim.
	main process
}

// choose returns the processes that get the checkpoint signal. It never picks
// one that the signal would kill.
func (t tree) choose(target config.Target, signal syscall.Signal) []process {
	switch target.Mode {
	case config.TargetMain:
		if t.main.reactsTo(signal) {
			return []process{t.main}
		}
		return nil
	case config.TargetHandlers:
		return t.filter(func(p process) bool { return p.handles(signal) })
	case config.TargetName:
		return t.topmost(t.roots(), signal, func(p process) bool { return p.catches(signal) && p.matches(target.Pattern) })
	default:
		return t.topmost(t.roots(), signal, func(p process) bool { return p.handles(signal) })
	}
}

// getsStopSignal reports whether a signal to the main process arrives at p.
// An init wrapper or a launcher passes it to its children, and dumb-init to a whole group.
func (t tree) getsStopSignal(p process) bool {
	if p.pid == t.main.pid || t.main.name == "dumb-init" {
		return true
	}
	// Taking p out ends the walk even if recycled PIDs have made a loop.
	rest := tree{main: t.main, processes: t.filter(func(other process) bool { return other.pid != p.pid })}
	return slices.ContainsFunc(append(rest.processes, t.main), func(parent process) bool {
		return parent.pid == p.parent && (parent.isInitWrapper() || parent.isHelper()) && rest.getsStopSignal(parent)
	})
}

// roots has the main process, and orphans that went to the pod's pause
// process. It leaves out execs, which are the shim's other children.
func (t tree) roots() []process {
	inside := map[int]bool{}
	for _, p := range t.processes {
		inside[p.pid] = true
	}
	return t.filter(func(p process) bool { return p.pid == t.main.pid || !inside[p.parent] && p.parent != t.main.parent })
}

// topmost stops at the first wanted process on each branch, which spares the
// workers that inherited a trainer's handler. A shell counts only if nothing
// below it surely does: it defers its trap until its foreground child has ended.
func (t tree) topmost(level []process, signal syscall.Signal, wanted func(process) bool) []process {
	var chosen []process
	for _, p := range level {
		var below []process
		if !wanted(p) || p.isShell() {
			below = t.topmost(t.filter(func(child process) bool { return child.parent == p.pid }), signal, wanted)
		}
		if wanted(p) && !slices.ContainsFunc(below, func(child process) bool { return !child.mayIgnore(signal) }) {
			below = append(below, p)
		}
		chosen = append(chosen, below...)
	}
	return chosen
}

func (t tree) filter(keep func(process) bool) []process {
	var kept []process
	for _, p := range t.processes {
		if keep(p) {
			kept = append(kept, p)
		}
	}
	return kept
}
