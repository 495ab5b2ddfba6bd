package kubelet

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
)

// programs are the names of the processes that kubelet runs in.
var programs = []string{"kubelet", "k3s", "k3s-server", "k3s-agent"}

// process is a running kubelet.
type process struct {
	// dir is in procfs.
	dir, name string
	args      []string
	// unitArgs are those that systemd started it with, where it has hidden its own.
	unitArgs []string
}

func findProcess(ctx context.Context) (process, error) {
	dirs, err := filepath.Glob("/proc/[0-9]*")
	if err != nil {
		return process{}, err
	}
	for _, dir := range dirs {
		if p, found := processAt(dir); found && isHostProcess(dir) {
			if p.isK3s() && len(p.args) <= 2 {
				p.unitArgs = unitArgs(ctx, dir)
			}
			return p, nil
		}
	}
	return process{}, ErrNotRunning
}

func processAt(dir string) (process, bool) {
	comm, _ := os.ReadFile(filepath.Join(dir, "comm"))
	p := process{dir: dir, name: strings.TrimSuffix(string(comm), "\n")}
	if !slices.Contains(programs, p.name) {
		return p, false
	}
	cmdline, _ := os.ReadFile(filepath.Join(dir, "cmdline"))
	p.args = strings.Split(strings.TrimRight(string(cmdline), "\x00"), "\x00")
	// k3s is also kubectl and more, and may put its subcommand into its first argument.
	words := strings.Fields(strings.Join(p.args, " "))
	return p, len(words) > 0 && (!p.isK3s() || len(words) > 1 && (words[1] == "server" || words[1] == "agent"))
}

func (p process) runs() bool {
	if p.dir == "" {
		return false
	}
	now, found := processAt(p.dir)
	return found && slices.Equal(now.args, p.args)
}

func (p process) isK3s() bool { return p.name != "kubelet" }

func (p process) read() (Kubelet, error) {
	if p.isK3s() {
		return fromK3s(slices.Concat(p.args[1:], p.unitArgs), k3sConfig)
	}
	cwd, cwdErr := os.Readlink(filepath.Join(p.dir, "cwd"))
	k, err := fromArgs(p.args[1:], cwd)
	return k, errors.Join(cwdErr, err)
}

// isHostProcess passes over the kubelets that CI jobs run in their pods, and
// whatever else calls itself one.
func isHostProcess(procDir string) bool {
	process, processErr := os.Stat(procDir)
	root, rootErr := os.Stat(filepath.Join(procDir, "root"))
	ownRoot, ownErr := os.Stat("/")
	if errors.Join(processErr, rootErr, ownErr) != nil {
		return false
	}
	owner, ok := process.Sys().(*syscall.Stat_t)
	return ok && owner.Uid == 0 && os.SameFile(root, ownRoot)
}
