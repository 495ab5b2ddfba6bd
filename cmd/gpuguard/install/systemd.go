package install

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"regexp"
	"strconv"
	"strings"

	"github.com/gpuguard/gpuguard/internal/procfs"
)

const logindUnit = "systemd-logind.service"

// systemctlOutput runs systemctl, and returns its trimmed output even if it fails.
// The error includes the standard error, on one line.
func systemctlOutput(ctx context.Context, args ...string) (string, error) {
	output, err := exec.CommandContext(ctx, "systemctl", args...).Output()
	if exitErr, ok := errors.AsType[*exec.ExitError](err); ok {
		stderr := strings.Join(strings.Fields(string(exitErr.Stderr)), " ")
		err = fmt.Errorf("%w: %s", err, stderr)
	}
	if err != nil {
		err = fmt.Errorf("systemctl %s: %w", strings.Join(args, " "), err)
	}
	return strings.TrimSpace(string(output)), err
}

func runSystemctl(ctx context.Context, args ...string) error {
	_, err := systemctlOutput(ctx, args...)
	return err
}

// isSystemdRunning reports whether systemctl reaches a running systemd. It does not in a chroot, or
// during an image build.
func isSystemdRunning(ctx context.Context) bool {
	state, _ := systemctlOutput(ctx, "show", "--value", "--property=SystemState")
	return state != ""
}

func isEnabled(ctx context.Context, unit string) bool {
	state, _ := systemctlOutput(ctx, "is-enabled", unit)
	return state == "enabled"
}

func isActive(ctx context.Context, unit string) bool {
	state, _ := systemctlOutput(ctx, "is-active", unit)
	return state == "active" || state == "activating"
}

// supervisorUnitPattern matches the services whose main process may start containerd or kubelet as a child.
var supervisorUnitPattern = regexp.MustCompile(`containerd|kubelet|k3s|rke2|k0s`)

// findUnit returns the systemd service whose main process is the daemon, or is a supervisor of the daemon.
//
// The daemon's cgroup does not identify the service: kubelet can move itself to another cgroup, and a
// daemon that was started by hand is in the cgroup of the SSH server.
func findUnit(ctx context.Context, daemon procfs.Process) (string, error) {
	units, err := servicesByMainPID(ctx)
	if err != nil {
		return "", err
	}
	for process := daemon; process > 1; process = process.Parent() {
		unit := units[process]
		if unit == "" {
			continue
		}
		if process == daemon || supervisorUnitPattern.MatchString(unit) {
			return unit, nil
		}
	}
	return "", fmt.Errorf("no systemd service runs %s (PID %d); leave out --restart, and restart it yourself",
		daemon.Name(), daemon)
}

// servicesByMainPID returns the names of systemd's services by their main process.
func servicesByMainPID(ctx context.Context) (map[procfs.Process]string, error) {
	output, err := systemctlOutput(ctx, "show", "--property=Id,MainPID", "*.service")
	if err != nil {
		return nil, err
	}

	units := map[procfs.Process]string{}
	for service := range strings.SplitSeq(output, "\n\n") {
		properties := map[string]string{}
		for line := range strings.Lines(service) {
			name, value, _ := strings.Cut(strings.TrimSpace(line), "=")
			properties[name] = value
		}
		pid, _ := strconv.Atoi(properties["MainPID"])
		units[procfs.Process(pid)] = properties["Id"]
	}
	return units, nil
}
