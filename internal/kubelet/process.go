package kubelet

import (
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/gpuguard/gpuguard/internal/procfs"
)

// process is a running kubelet, or a program that has one inside.
type process struct {
	procfs.Process

	name string
	args []string
	// unitArgs are those that systemd started it with, where it has hidden its own.
	unitArgs []string
}

// processNames are the names of the processes that kubelet runs in.
var processNames = []string{"kubelet", kubelite, "k3s", "k3s-server", "k3s-agent"}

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

func (p process) containsKubelet() bool {
	// k3s is also kubectl and more, and may put its subcommand into its first argument.
	words := strings.Fields(strings.Join(p.args, " "))
	return slices.Contains(processNames, p.name) && len(words) > 0 && (!p.isK3s() || len(words) > 1 && (words[1] == "server" || words[1] == "agent"))
}

func (p process) isRunning() bool { return p.Process != 0 && slices.Equal(p.Args(), p.args) }

func (p process) isK3s() bool { return strings.HasPrefix(p.name, "k3s") }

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
	k.Process, k.Startup.Process = p.Dir(), p.Process
	return k, err
}
