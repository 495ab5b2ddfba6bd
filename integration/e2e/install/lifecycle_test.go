package install

import (
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/cmd/gpuguard/doctor"
	"github.com/gpuguard/gpuguard/integration/installtest"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/paths"
)

func daemonPIDs(t *testing.T) [2]string {
	t.Helper()
	return [2]string{installtest.MainPID(t, "containerd"), installtest.MainPID(t, "kubelet")}
}

func TestFromInstallToRemoval(t *testing.T) {
	suite.Node(t)
	daemonFiles := installtest.Snapshot(t, "/etc/containerd", node.BareKubeletConfig)
	n := withPackage(t)
	withRuntimeClass(t)
	require.Equal(t, daemonFiles, installtest.Snapshot(t, "/etc/containerd", node.BareKubeletConfig), "the package changes no setting")
	bystander := node.Pod("bystander", node.Stock, node.Container("main", "workload", "pause", "bystander-marker"))
	bystander.Spec.RuntimeClassName = nil
	n.RunPods(t, bystander)
	packaged, pids, bystanderPID := installtest.Configuration(t), daemonPIDs(t), node.Processes("bystander-marker")

	findings := installtest.Doctor(t, installtest.Program)
	for _, check := range []string{"handler", "agent", "gate", "shutdown"} {
		assert.Equal(t, doctor.Fail, findings[check].Status, check)
	}
	diff := node.Must(t, gpuguard, "install", "--dry-run")
	t.Log("\n" + diff)
	assert.Contains(t, diff, "+runtime_path = '/usr/bin/containerd-shim-gpuguard-v2'\n")
	assert.Contains(t, diff, "+imageServiceEndpoint: unix:///run/gpuguard/gate.sock\n")
	assert.Contains(t, diff, "+InhibitDelayMaxSec=90\n")
	require.Equal(t, packaged, installtest.Configuration(t), "a dry run")

	assert.Contains(t, node.Must(t, gpuguard, "install"), "To do: restart containerd")
	require.Equal(t, pids, daemonPIDs(t), "no restart without --restart")
	assert.Contains(t, node.Must(t, gpuguard, "install", "--restart"), "Done: restarted containerd.service\nDone: restarted kubelet.service\n")
	require.NoError(t, n.AwaitKubelet(t.Context()))
	installtest.RequireHealthy(t, installtest.Program)
	installed, pids := installtest.Configuration(t), daemonPIDs(t)
	assert.Contains(t, node.Must(t, gpuguard, "install", "--restart"), "Nothing to change.")
	assert.Equal(t, installed, installtest.Configuration(t))
	assert.Equal(t, pids, daemonPIDs(t))

	job := installtest.Start(t, n, "trainer")
	job.AssertFenced(t)
	installtest.AssertKubeletsPullIsRefused(t, n, installtest.Program, "huge")
	assertRootsAlone(t)

	agent := installtest.MainPID(t, "gpuguard-agent")
	node.Must(t, dpkg, "--install", installtest.Deb(node.NextRelease))
	assert.NotEqual(t, agent, installtest.MainPID(t, "gpuguard-agent"))
	assert.Equal(t, pids, daemonPIDs(t), "an upgrade restarts neither")
	// The new binary must find the old shims too.
	node.Must(t, systemctl, "restart", "containerd")
	installtest.RequireHealthy(t, installtest.Program)
	job.AssertFenced(t)

	assert.Contains(t, refused(t, gpuguard, "uninstall", "--restart"), "these still run under gpuguard: default/trainer;")
	assert.Contains(t, refused(t, dpkg, "--remove", "gpuguard"), "default/trainer")
	require.Equal(t, installed, installtest.Configuration(t))
	job.AssertSavesOnDeletion(t)
	assert.Contains(t, refused(t, dpkg, "--remove", "gpuguard"), `run "gpuguard uninstall --restart" first`)

	// The operator's later lines stay.
	const later = "\n[debug]\nlevel = 'info'\n"
	require.NoError(t, node.WriteFile(node.ContainerdConfigFile, read(t, node.ContainerdConfigFile)+later))
	assert.Contains(t, node.Must(t, gpuguard, "uninstall"), "until then it needs the gate")
	assert.Contains(t, node.Must(t, gpuguard, "uninstall", "--offline", "--distribution=stock"), "until then it needs the gate")
	assert.Equal(t, "active\n", node.Must(t, systemctl, "is-active", "gpuguard-gate"))
	assert.Contains(t, refused(t, dpkg, "--remove", "gpuguard"), "the running containerd, the running kubelet")
	assert.Contains(t, node.Must(t, gpuguard, "uninstall", "--restart"), "Done: restarted kubelet.service\nDone: restarted containerd.service\nDone: disabled")
	require.Equal(t, node.BareContainerdConfig()+later, read(t, node.ContainerdConfigFile))
	require.NoError(t, node.WriteFile(node.ContainerdConfigFile, node.BareContainerdConfig()))
	assert.Equal(t, packaged, installtest.Configuration(t))
	assert.Contains(t, node.Must(t, gpuguard, "uninstall"), "Nothing to change.")
	node.Must(t, dpkg, "--remove", "gpuguard")
	assert.NoFileExists(t, installtest.Program)
	assert.Equal(t, bystanderPID, node.Processes("bystander-marker"), "it lived through all that")
}

func assertRootsAlone(t *testing.T) {
	t.Helper()
	for _, root := range []string{paths.Run, paths.State} {
		require.NoError(t, filepath.WalkDir(root, func(path string, _ fs.DirEntry, err error) error {
			info, statErr := os.Lstat(path)
			// The test node makes this one, as a mount point.
			if err == nil && statErr == nil && path != paths.State {
				assert.Zero(t, info.Mode().Perm()&0o077, "%s is %s", path, info.Mode())
			}
			return nil
		}))
	}
}

func TestEachJobCanBeLeftOff(t *testing.T) {
	n := withPackage(t)
	kubelets, pids := read(t, node.BareKubeletConfig), daemonPIDs(t)
	node.Must(t, gpuguard, "install", "--restart", "--without", "reserve,checkpoint", "--mode", "audit")
	assert.Equal(t, kubelets, read(t, node.BareKubeletConfig))
	assert.Equal(t, pids[1], daemonPIDs(t)[1])
	assert.NoDirExists(t, "/etc/systemd/logind.conf.d")
	assert.NoFileExists(t, paths.GateSocket)
	installtest.RequireHealthy(t, installtest.Program)
	assert.Equal(t, "fence: audit, reserve: off, checkpoint: off", installtest.Doctor(t, installtest.Program)["settings"].Detail)

	assert.Contains(t, node.Must(t, gpuguard, "install", "--restart"), "Nothing to change.", "a bare run keeps those choices")

	node.Must(t, gpuguard, "install", "--restart", "--reset", "--without", "fence", "--without", "checkpoint")
	require.NoError(t, n.AwaitKubelet(t.Context()))
	assert.Equal(t, node.BareContainerdConfig(), read(t, node.ContainerdConfigFile))
	installtest.RequireHealthy(t, installtest.Program)
	findings := installtest.Doctor(t, installtest.Program)
	assert.Equal(t, "fence: off, reserve: enforce, checkpoint: off", findings["settings"].Detail)
	assert.Equal(t, doctor.OK, findings["gate"].Status)

	// Kubelet lets go of the gate before that stops.
	report := node.Must(t, gpuguard, "install", "--restart", "--without", "reserve")
	assert.Less(t, strings.Index(report, "restarted kubelet.service"), strings.Index(report, "stopped gpuguard-gate.socket"), report)
	assert.Equal(t, kubelets, read(t, node.BareKubeletConfig))
}

func TestTheRPMIsAsCareful(t *testing.T) {
	n := suite.Node(t)
	before := installtest.Configuration(t)
	rpm := []string{
		"RPM_CONFIGDIR=" + node.Tool(t, "debian/usr/lib/rpm"), node.Tool(t, "debian/usr/bin/rpm"), "--dbpath=" + t.TempDir(), "--nodeps", "--noplugins",
		"--define=_install_script_path " + os.Getenv("PATH"), "--define=_tmppath " + t.TempDir(),
	}
	file := func(version string) string {
		found, _ := filepath.Glob(node.Dist(version) + "/*.rpm")
		require.Len(t, found, 1)
		return found[0]
	}
	node.Must(t, node.InDebian, append(rpm, "--install", file(node.Release))...)
	node.Must(t, gpuguard, "install", "--restart", "--set", "reserve.margin=2%")
	agent := installtest.MainPID(t, "gpuguard-agent")
	node.Must(t, node.InDebian, append(rpm, "--upgrade", file(node.NextRelease))...)
	assert.Contains(t, node.Must(t, gpuguard, "--version"), node.NextRelease)
	assert.NotContains(t, []string{agent, "0"}, installtest.MainPID(t, "gpuguard-agent"))
	assert.Contains(t, node.Must(t, gpuguard, "config", "check"), "margin = '2%'")

	assert.Contains(t, refused(t, node.InDebian, append(rpm, "--erase", "gpuguard")...), `run "gpuguard uninstall --restart" first`)
	node.Must(t, gpuguard, "uninstall", "--restart")
	node.Must(t, node.InDebian, append(rpm, "--erase", "gpuguard")...)
	assert.NoFileExists(t, installtest.Program)
	assert.Equal(t, before, installtest.Configuration(t))
	require.NoError(t, n.AwaitKubelet(t.Context()))
}
