package install

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/cmd/gpuguard/doctor"
	"github.com/gpuguard/gpuguard/integration/installtest"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/paths"
)

// daemonPIDs has the main PIDs of containerd and kubelet. Tests compare them to detect a restart.
type daemonPIDs struct {
	containerd string
	kubelet    string
}

func readDaemonPIDs(t *testing.T) daemonPIDs {
	t.Helper()
	return daemonPIDs{
		containerd: installtest.MainPID(t, "containerd"),
		kubelet:    installtest.MainPID(t, "kubelet"),
	}
}

func TestDebFromInstallToRemoval(t *testing.T) {
	suite.Node(t)
	daemonConfigs := installtest.Snapshot(t, "/etc/containerd", node.BareKubeletConfig)
	n := installPackage(t)
	createRuntimeClass(t)
	require.Equal(t, daemonConfigs, installtest.Snapshot(t, "/etc/containerd", node.BareKubeletConfig),
		"installing the package must not change the config of containerd or kubelet")

	// This pod does not use gpuguard, and must keep running through the whole test.
	bystander := node.Pod("bystander", node.Stock, node.Container("main", "workload", "pause", "bystander-marker"))
	bystander.Spec.RuntimeClassName = nil
	n.RunPods(t, bystander)
	beforeInstall := installtest.SnapshotConfig(t)
	pids := readDaemonPIDs(t)
	bystanderPIDs := node.Processes("bystander-marker")

	findings := installtest.Doctor(t, installtest.Program)
	for _, check := range []string{"handler", "agent", "gate", "shutdown"} {
		assert.Equal(t, doctor.Fail, findings[check].Status, check)
	}

	diff := node.Must(t, gpuguard, "install", "--dry-run")
	t.Log("\n" + diff)
	assert.Contains(t, diff, "+runtime_path = '/usr/bin/containerd-shim-gpuguard-v2'\n")
	assert.Contains(t, diff, "+imageServiceEndpoint: unix:///run/gpuguard/gate.sock\n")
	assert.Contains(t, diff, "+InhibitDelayMaxSec=90\n")
	require.Equal(t, beforeInstall, installtest.SnapshotConfig(t), "a dry run must not change any file")

	// Install, first without and then with a restart of the daemons.
	assert.Contains(t, node.Must(t, gpuguard, "install"), "To do: restart containerd")
	require.Equal(t, pids, readDaemonPIDs(t), "the daemons must not restart without --restart")
	assert.Contains(t, node.Must(t, gpuguard, "install", "--restart"),
		"Done: restarted containerd.service\nDone: restarted kubelet.service\n")
	require.NoError(t, n.WaitKubelet(t.Context()))
	installtest.RequireHealthy(t, installtest.Program)

	// Running the installer again changes nothing.
	afterInstall := installtest.SnapshotConfig(t)
	pids = readDaemonPIDs(t)
	assert.Contains(t, node.Must(t, gpuguard, "install", "--restart"), "Nothing to change.")
	assert.Equal(t, afterInstall, installtest.SnapshotConfig(t))
	assert.Equal(t, pids, readDaemonPIDs(t))

	workload := installtest.StartWorkload(t, n, "trainer")
	workload.AssertFenced(t)
	installtest.AssertOversizedPullIsRefused(t, n, installtest.Program, "huge")
	assertStateIsPrivate(t)

	// Upgrade the package while the workload runs.
	agentPID := installtest.MainPID(t, "gpuguard-agent")
	node.Must(t, dpkg, "--install", installtest.Deb(node.NextRelease))
	assert.NotEqual(t, agentPID, installtest.MainPID(t, "gpuguard-agent"))
	assert.Equal(t, pids, readDaemonPIDs(t), "an upgrade must not restart containerd or kubelet")
	// After containerd restarts, the new release must also find the shims that the old release started.
	node.Must(t, systemctl, "restart", "containerd")
	installtest.RequireHealthy(t, installtest.Program)
	workload.AssertFenced(t)

	// Removal is refused while a pod uses gpuguard, and after that until "gpuguard uninstall" has run.
	assert.Contains(t, mustFail(t, gpuguard, "uninstall", "--restart"), "these still run under gpuguard: default/trainer;")
	assert.Contains(t, mustFail(t, dpkg, "--remove", "gpuguard"), "default/trainer")
	require.Equal(t, afterInstall, installtest.SnapshotConfig(t))
	workload.AssertSavesOnDeletion(t)
	assert.Contains(t, mustFail(t, dpkg, "--remove", "gpuguard"), `run "gpuguard uninstall --restart" first`)

	// Uninstalling keeps the lines that the operator added after the installation.
	const operatorLines = "\n[debug]\nlevel = 'info'\n"
	require.NoError(t, node.WriteFile(node.ContainerdConfigFile, readFile(t, node.ContainerdConfigFile)+operatorLines))
	assert.Contains(t, node.Must(t, gpuguard, "uninstall"), "until then it needs the gate")
	assert.Contains(t, node.Must(t, gpuguard, "uninstall", "--offline", "--distribution=stock"), "until then it needs the gate")
	assert.Equal(t, "active\n", node.Must(t, systemctl, "is-active", "gpuguard-gate"))
	assert.Contains(t, mustFail(t, dpkg, "--remove", "gpuguard"), "the running containerd, the running kubelet")
	assert.Contains(t, node.Must(t, gpuguard, "uninstall", "--restart"),
		"Done: restarted kubelet.service\nDone: restarted containerd.service\nDone: disabled")
	require.Equal(t, node.BareContainerdConfig()+operatorLines, readFile(t, node.ContainerdConfigFile))

	require.NoError(t, node.WriteFile(node.ContainerdConfigFile, node.BareContainerdConfig()))
	assert.Equal(t, beforeInstall, installtest.SnapshotConfig(t))
	assert.Contains(t, node.Must(t, gpuguard, "uninstall"), "Nothing to change.")
	node.Must(t, dpkg, "--remove", "gpuguard")
	assert.NoFileExists(t, installtest.Program)
	assert.Equal(t, bystanderPIDs, node.Processes("bystander-marker"), "the pod without gpuguard must still be running")
}

// assertStateIsPrivate checks that only the owner has access to the files in gpuguard's run and state directories.
func assertStateIsPrivate(t *testing.T) {
	t.Helper()
	const groupAndOthers = 0o077
	for _, root := range []string{paths.Run, paths.State} {
		require.DirExists(t, root)
		require.NoError(t, filepath.WalkDir(root, func(path string, _ fs.DirEntry, err error) error {
			info, statErr := os.Lstat(path)
			// The state directory itself is skipped, because the test node creates it as a mount point.
			if err == nil && statErr == nil && path != paths.State {
				assert.Zero(t, info.Mode().Perm()&groupAndOthers, "%s has mode %s", path, info.Mode())
			}
			return nil
		}))
	}
}

func TestInstallCanOmitEachFeature(t *testing.T) {
	n := installPackage(t)
	kubeletConfig := readFile(t, node.BareKubeletConfig)
	pids := readDaemonPIDs(t)

	// With only Fence, kubelet and logind are not changed.
	node.Must(t, gpuguard, "install", "--restart", "--without", "reserve,checkpoint", "--mode", "audit")
	assert.Equal(t, kubeletConfig, readFile(t, node.BareKubeletConfig))
	assert.Equal(t, pids.kubelet, readDaemonPIDs(t).kubelet)
	assert.NoDirExists(t, "/etc/systemd/logind.conf.d")
	assert.NoFileExists(t, paths.GateSocket)
	installtest.RequireHealthy(t, installtest.Program)
	findings := installtest.Doctor(t, installtest.Program)
	assert.Equal(t, "fence: audit, reserve: off, checkpoint: off", findings["settings"].Detail)

	assert.Contains(t, node.Must(t, gpuguard, "install", "--restart"), "Nothing to change.",
		"a run without --without and --mode must keep the earlier choices")

	// With only Reserve, containerd's config file is not changed.
	node.Must(t, gpuguard, "install", "--restart", "--reset", "--without", "fence", "--without", "checkpoint")
	require.NoError(t, n.WaitKubelet(t.Context()))
	assert.Equal(t, node.BareContainerdConfig(), readFile(t, node.ContainerdConfigFile))
	installtest.RequireHealthy(t, installtest.Program)
	findings = installtest.Doctor(t, installtest.Program)
	assert.Equal(t, "fence: off, reserve: enforce, checkpoint: off", findings["settings"].Detail)
	assert.Equal(t, doctor.OK, findings["gate"].Status)

	// When Reserve is turned off, kubelet must stop using the gate before the gate is stopped.
	report := node.Must(t, gpuguard, "install", "--restart", "--without", "reserve")
	kubeletRestart := strings.Index(report, "restarted kubelet.service")
	gateStop := strings.Index(report, "stopped gpuguard-gate.socket")
	require.NotEqual(t, -1, kubeletRestart, report)
	assert.Less(t, kubeletRestart, gateStop, report)
	assert.Equal(t, kubeletConfig, readFile(t, node.BareKubeletConfig))
}

func TestRPMFromInstallToRemoval(t *testing.T) {
	n := suite.Node(t)
	before := installtest.SnapshotConfig(t)
	rpm := []string{
		"RPM_CONFIGDIR=" + node.Tool(t, "debian/usr/lib/rpm"),
		node.Tool(t, "debian/usr/bin/rpm"),
		"--dbpath=" + t.TempDir(),
		"--nodeps",
		"--noplugins",
		"--define=_install_script_path " + os.Getenv("PATH"),
		"--define=_tmppath " + t.TempDir(),
	}
	packageFile := func(version string) string {
		matches, _ := filepath.Glob(node.Dist(version) + "/*.rpm")
		require.Len(t, matches, 1)
		return matches[0]
	}

	node.Must(t, node.InDebian, append(rpm, "--install", packageFile(node.Release))...)
	rpmQuery := slices.DeleteFunc(slices.Clone(rpm), func(arg string) bool { return arg == "--nodeps" })
	licence := node.Must(t, node.InDebian, append(rpmQuery, "--query", "--queryformat=%{LICENSE}", "gpuguard")...)
	assert.Equal(t, "Apache-2.0", licence)
	node.Must(t, gpuguard, "install", "--restart", "--set", "reserve.margin=2%")
	agentPID := installtest.MainPID(t, "gpuguard-agent")

	node.Must(t, node.InDebian, append(rpm, "--upgrade", packageFile(node.NextRelease))...)
	assert.Contains(t, node.Must(t, gpuguard, "--version"), node.NextRelease)
	assert.NotContains(t, []string{agentPID, "0"}, installtest.MainPID(t, "gpuguard-agent"), "the agent must restart")
	assert.Contains(t, node.Must(t, gpuguard, "config", "check"), "margin = '2%'")

	message := mustFail(t, node.InDebian, append(rpm, "--erase", "gpuguard")...)
	assert.Contains(t, message, `run "gpuguard uninstall --restart" first`)
	node.Must(t, gpuguard, "uninstall", "--restart")
	node.Must(t, node.InDebian, append(rpm, "--erase", "gpuguard")...)
	assert.NoFileExists(t, installtest.Program)
	assert.Equal(t, before, installtest.SnapshotConfig(t))
	require.NoError(t, n.WaitKubelet(t.Context()))
}
