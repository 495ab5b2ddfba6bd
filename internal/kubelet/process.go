package kubelet

import (
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/gpuguard/gpuguard/internal/procfs"
)

// process is a running kubelet, or a running program that embeds kubelet.
type process struct {
	procfs.Process

	name string
	args []string
	// unitArgs is the command line from the process's systemd unit. It is set only if k3s has erased its arguments.
	unitArgs []string
}

// processNames are the names of the processes that kubelet runs in.
var processNames = []string{"kubelet", kubelite, "k3s", "k3s-server", "k3s-agent"}

// findProcess returns the host process that runs kubelet, or [ErrNotRunning].
func findProcess(ctx context.Context) (process, error) {
	for _, candidate := range procfs.Named(processNames...) {
		p := process{Process: candidate, name: candidate.Name(), args: candidate.Args()}
		if !p.containsKubelet() {
			continue
		}
		if p.isK3s() && len(p.args) <= 2 {
			p.unitArgs = unitArgs(ctx, p.Dir())
		}
		return p, nil
	}
	return process{}, ErrNotRunning
}

// containsKubelet reports whether the process's name and arguments show that it runs kubelet.
func (p process) containsKubelet() bool {
	// Split the arguments again, because k3s may put its subcommand into args[0], as in "k3s server".
	words := strings.Fields(strings.Join(p.args, " "))
	if !slices.Contains(processNames, p.name) || len(words) == 0 {
		return false
	}
	if !p.isK3s() {
		return true
	}
	// The k3s binary is also kubectl and other tools. Only two of its subcommands run kubelet.
	if len(words) < 2 {
		return false
	}
	return words[1] == "server" || words[1] == "agent"
}

// isRunning reports whether the process still exists. It compares the arguments, because a PID can be reused.
func (p process) isRunning() bool { return p.Process != 0 && slices.Equal(p.Args(), p.args) }

func (p process) isK3s() bool { return strings.HasPrefix(p.name, "k3s") }

// read returns kubelet's configuration from the process's command line and config files.
func (p process) read() (k Kubelet, err error) {
	switch {
	case p.isK3s():
		k, err = fromK3s(slices.Concat(p.args[1:], p.unitArgs), k3sConfigFile)
	case p.name == kubelite:
		k, err = fromKubelite(p.args[1:], p.Getenv)
	default:
		cwd, cwdErr := p.WorkDir()
		k, err = fromArgs(p.args[1:], cwd)
		err = errors.Join(cwdErr, err)
	}
	k.Process = p.Dir()
	k.Startup.Process = p.Process
	return k, err
}
