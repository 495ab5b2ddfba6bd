package saver

import (
	"slices"
	"strings"
	"syscall"
)

// This file has the names that settle what /proc cannot show: that a process with
// nothing below it catches a signal for another purpose. Names have at most 15 bytes.

var (
	// initWrappers pass signals on, some of them to a whole process group.
	initWrappers = []string{"tini", "tini-static", "docker-init", "dumb-init", "catatonit", "s6-svscan", "s6-supervise"}
	// containerTools catch every signal, as Go programs do, and save nothing.
	containerTools = []string{"dockerd", "docker", "docker-proxy", "containerd", "containerd-shim", "runc", "rootlesskit", "buildkitd"}
	// launchers must not get the signal even if nothing below them catches it. They
	// would end what they run, or pass the signal to a child that would die of it.
	launchers = []string{
		"pt_elastic", "torchrun", "accelerate", "deepspeed", "mpirun", "mpiexec", "orterun", "prterun",
		"Runner.Listener", "Runner.Worker", "supervisord", "uv", "sudo", "su", "runuser", "timeout", "make", "xargs",
	}
	// rayOwnProcesses have names like the names of Ray's tasks.
	rayOwnProcesses = []string{"IDLE", "DashboardA", "RuntimeEnv"}
	shells          = []string{"sh", "ash", "bash", "dash", "ksh", "zsh", "busybox"}

	// otherMeanings has the executables for which a signal has a meaning of its own.
	otherMeanings = map[syscall.Signal][]string{
		// Node.js opens its debugger, nginx reopens its logs, PostgreSQL's processes talk to each other, dd prints its progress.
		syscall.SIGUSR1: {"node", "nodejs", "nginx", "postgres", "dd"},
		// The JVM suspends a thread, and nginx starts a second master.
		syscall.SIGUSR2: {"java", "nginx", "postgres"},
		// The JVM dumps its threads.
		syscall.SIGQUIT: {"java"},
	}
)

func (p Process) isInitWrapper() bool   { return slices.Contains(initWrappers, p.Name) }
func (p Process) isContainerTool() bool { return slices.Contains(containerTools, p.Name) }
func (p Process) isKnownLauncher() bool { return slices.Contains(launchers, p.Name) }
func (p Process) isShell() bool         { return slices.Contains(shells, p.program) }

// isLoaderWorker reports whether p is a worker of PyTorch's DataLoader, which catches SIGTERM and then dies of it.
func (p Process) isLoaderWorker() bool { return p.Name == "pt_data_worker" }

// isRayTask reports whether p is a Ray worker that is running a task or an actor.
func (p Process) isRayTask() bool {
	task, isRay := strings.CutPrefix(p.Name, "ray::")
	return isRay && !slices.ContainsFunc(rayOwnProcesses, func(prefix string) bool { return strings.HasPrefix(task, prefix) })
}

// knownNotToSave returns why the handler of p for the signal does not save a checkpoint. It returns "" if the handler may do so.
func (p Process) knownNotToSave(signal syscall.Signal) string {
	switch {
	case p.isShell() && p.catches(syscall.SIGSEGV):
		return "it is a shell that catches every fatal signal, as bash does with a trap on EXIT"
	case p.isInitWrapper():
		return "it is an init wrapper"
	case p.isKnownLauncher():
		return "it has the name of a launcher"
	case p.isLoaderWorker():
		return "it is a data loader's worker"
	case p.isContainerTool():
		return "it belongs to a container runtime"
	case slices.Contains(otherMeanings[signal], p.program):
		return "the signal means something else to " + p.program
	default:
		return ""
	}
}
