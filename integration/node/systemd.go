package node

import (
	"context"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/internal/cgroup"
)

const systemdDir = workDir + "/systemd"

// startSystemd starts a user manager. Such a manager takes over the cgroup that it starts in, and
// requires /run/systemd/system to exist. runc must not see that directory, so it is in a private mount.
const startSystemd = `echo $$ >"$1/cgroup.procs" && mount -t tmpfs tmpfs /run/systemd && mkdir /run/systemd/system && ` +
	`exec "$2" --user --log-target=console`

// systemdProgram returns the path of one of systemd's programs that are not on PATH.
func systemdProgram(name string) string {
	if found, _ := filepath.Glob(debianDir() + "/lib/systemd/" + name); len(found) > 0 {
		return found[0]
	}
	return debianDir() + "/usr/lib/systemd/" + name
}

// managerVariables returns the environment of a manager that loads only the node's units and the units in unitDirs.
func managerVariables(unitDirs ...string) []string {
	return []string{
		"XDG_RUNTIME_DIR=" + systemdDir + "/run", "XDG_CONFIG_HOME=" + systemdDir + "/config",
		"SYSTEMD_UNIT_PATH=" + strings.Join(append([]string{systemdDir + "/units", systemdDir + "/config/systemd/user"}, unitDirs...), ":"),
		"SYSTEMD_GENERATOR_PATH=/dev/null", "SYSTEMD_ENVIRONMENT_GENERATOR_PATH=/dev/null",
		"LD_LIBRARY_PATH=" + debianPath("usr/lib/*-linux-gnu/systemd", "usr/lib/*-linux-gnu", "lib/*-linux-gnu"),
		"DBUS_SESSION_BUS_ADDRESS=unix:path=" + systemBus,
	}
}

// startManager runs a real systemd with the given units, and starts the units named in first.
func startManager(
	ctx context.Context, variables []string, units map[string]string, first ...string,
) (systemd *Daemon, systemctl Exec, err error) {
	group := filepath.Join(cgroup.Mountpoint, "systemd", "manager")
	if _, err := os.Stat(filepath.Dir(group)); err != nil {
		group = filepath.Join(cgroup.Mountpoint, "manager")
	}
	systemctl = func(ctx context.Context, args ...string) (string, error) {
		return Run(ctx, slices.Concat([]string{"env"}, variables, []string{"systemctl", "--user"}, args)...)
	}
	systemd = &Daemon{
		name: "systemd", env: append(environment(), variables...),
		args: []string{"unshare", "--mount", "--propagation", "slave", "sh", "-c", startSystemd, "sh", group, systemdProgram("systemd")},
		ready: func(ctx context.Context) error {
			_, err := systemctl(ctx, append([]string{"start"}, first...)...)
			return err
		},
	}
	err = errors.Join(
		os.RemoveAll(systemdDir),
		WriteFile(systemdDir+"/units/default.target", "[Unit]\n"), WriteFile(systemdDir+"/units/basic.target", "[Unit]\n"),
		os.MkdirAll(group, 0o755), os.MkdirAll("/run/systemd", 0o755), os.MkdirAll(systemdDir+"/run", 0o700),
	)
	for name, text := range units {
		err = errors.Join(err, WriteFile(systemdDir+"/units/"+name, text))
	}
	if err == nil {
		err = systemd.Start(ctx)
	}
	return systemd, systemctl, err
}

// runManager is [startManager] until the test ends. The result runs systemctl.
func runManager(tb testing.TB, units map[string]string, first ...string) Exec {
	tb.Helper()
	systemd, systemctl, err := startManager(tb.Context(), managerVariables(), units, first...)
	undo(tb, func(ctx context.Context) error {
		_, err := systemctl(ctx, append([]string{"stop"}, slices.Collect(maps.Keys(units))...)...)
		systemd.Stop(syscall.SIGKILL)
		return err
	})
	require.NoError(tb, err)
	return systemctl
}

// shippedUnit returns a unit from packaging, with the path of this checkout's binary.
func shippedUnit(name string) (string, error) {
	text, err := os.ReadFile(filepath.Join(sourceDir(), "packaging/systemd", name))
	return strings.Replace(string(text), "ExecStart=", "ExecStart="+buildDir()+"/", 1), err
}

// GateUnderSystemd runs the gate under a real systemd, with the units from
// packaging/, until the test ends. Only the socket is started. The result runs systemctl.
func (n *Node) GateUnderSystemd(t *testing.T) (systemctl Exec) {
	t.Helper()
	units := map[string]string{}
	for _, name := range []string{"gpuguard-gate.socket", "gpuguard-gate.service"} {
		var err error
		units[name], err = shippedUnit(name)
		require.NoError(t, err)
	}
	n.Gate.Stop(syscall.SIGTERM)
	undo(t, n.Gate.Start)
	return runManager(t, units, "gpuguard-gate.socket")
}
