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

func systemctlOutput(ctx context.Context, args ...string) (string, error) {
	output, err := exec.CommandContext(ctx, "systemctl", args...).Output()
	if failure, ok := errors.AsType[*exec.ExitError](err); ok {
		err = fmt.Errorf("%w: %s", err, strings.Join(strings.Fields(string(failure.Stderr)), " "))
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

// isSystemdRunning is false in a chroot, and in an image that is being built.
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

// supervisors are the services whose main process may start a daemon as its child.
var supervisors = regexp.MustCompile(`containerd|kubelet|k3s|rke2|k0s`)

// unitOf returns the service that runs a daemon. Its cgroup would not tell: kubelet
// can leave its own, and a daemon that was started by hand is in the SSH server's.
func unitOf(ctx context.Context, daemon procfs.Process) (string, error) {
	listing, err := systemctlOutput(ctx, "show", "--property=Id,MainPID", "*.service")
	if err != nil {
		return "", err
	}
	byMainPID := map[procfs.Process]string{}
	for service := range strings.SplitSeq(listing, "\n\n") {
		properties := map[string]string{}
		for line := range strings.Lines(service) {
			name, value, _ := strings.Cut(strings.TrimSpace(line), "=")
			properties[name] = value
		}
		pid, _ := strconv.Atoi(properties["MainPID"])
		byMainPID[procfs.Process(pid)] = properties["Id"]
	}
	for p := daemon; p > 1; p = p.Parent() {
		if unit := byMainPID[p]; unit != "" && (p == daemon || supervisors.MatchString(unit)) {
			return unit, nil
		}
	}
	return "", fmt.Errorf("no systemd service runs %s (PID %d); leave out --restart, and restart it yourself", daemon.Name(), daemon)
}
