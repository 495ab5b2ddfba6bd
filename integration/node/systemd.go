package node

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/internal/cgroup"
)

const systemdDir = workDir + "/systemd"

// A manager that is not PID 1 takes over the cgroup that it starts in, and wants
// to find that the machine was booted by one. runc must not find that too.
const startSystemd = `echo $$ >"$1/cgroup.procs" && mount -t tmpfs tmpfs /run/systemd && mkdir /run/systemd/system && exec "$2" --user --log-target=console`

// GateUnderSystemd hands the gate to a real systemd, with the units that are
// shipped, until the test ends. Only the socket is started. The result runs systemctl.
func (n *Node) GateUnderSystemd(t *testing.T) (systemctl Exec) {
	t.Helper()
	manager, _ := filepath.Glob(debianDir() + "/lib/systemd/systemd")
	if len(manager) == 0 {
		manager = []string{tool(t, "debian", "usr/lib/systemd/systemd")}
	}
	group := filepath.Join(cgroup.Mountpoint, "systemd", "manager")
	if _, err := os.Stat(filepath.Dir(group)); err != nil {
		group = filepath.Join(cgroup.Mountpoint, "manager")
	}
	for _, unit := range []string{"gpuguard-gate.socket", "gpuguard-gate.service"} {
		text, err := os.ReadFile(filepath.Join(sourceDir(), "packaging/systemd", unit))
		require.NoError(t, err)
		require.NoError(t, WriteFile(systemdDir+"/units/"+unit, strings.Replace(string(text), "ExecStart=", "ExecStart="+buildDir()+"/", 1)))
	}
	require.NoError(t, errors.Join(
		WriteFile(systemdDir+"/units/default.target", "[Unit]\n"), WriteFile(systemdDir+"/units/basic.target", "[Unit]\n"),
		os.MkdirAll(group, 0o755), os.MkdirAll("/run/systemd", 0o755), os.MkdirAll(systemdDir+"/run", 0o700),
	))
	variables := []string{
		"XDG_RUNTIME_DIR=" + systemdDir + "/run", "SYSTEMD_UNIT_PATH=" + systemdDir + "/units", "SYSTEMD_GENERATOR_PATH=/dev/null", "SYSTEMD_ENVIRONMENT_GENERATOR_PATH=/dev/null",
		"LD_LIBRARY_PATH=" + debianPath("usr/lib/*-linux-gnu/systemd", "usr/lib/*-linux-gnu", "lib/*-linux-gnu"),
	}
	systemctl = func(ctx context.Context, args ...string) (string, error) {
		return Run(ctx, append(append(append([]string{"env"}, variables...), "systemctl", "--user"), args...)...)
	}
	systemd := &Daemon{
		name: "systemd", args: []string{"unshare", "--mount", "--propagation", "slave", "sh", "-c", startSystemd, "sh", group, manager[0]}, env: append(environment(), variables...),
		ready: func(ctx context.Context) error {
			_, err := systemctl(ctx, "start", "gpuguard-gate.socket")
			return err
		},
	}
	n.Gate.Stop(syscall.SIGTERM)
	undo(t, func(ctx context.Context) error {
		_, err := systemctl(ctx, "stop", "gpuguard-gate.socket", "gpuguard-gate.service")
		systemd.Stop(syscall.SIGKILL)
		return errors.Join(err, n.Gate.Start(ctx))
	})
	require.NoError(t, systemd.Start(t.Context()))
	return systemctl
}
