//go:build vm

// Package install installs, upgrades and removes the Debian package in a virtual machine that starts
// without gpuguard.
package install

import (
	"encoding/json"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/integration/installtest"
	"github.com/gpuguard/gpuguard/integration/node"
)

var suite node.Suite

func TestMain(m *testing.M) {
	suite.Run(m, node.Options{Kind: node.VM, Bare: true})
}

const (
	// originalConfigFile keeps the node's configuration from before the installation across the reboot.
	originalConfigFile = "/root/configuration.json"
	timeoutFlag        = "--timeout=10m"

	// A kubelet without an API server cannot use a RuntimeClass. On such a node, the operator makes gpuguard
	// the default runtime in containerd's config.
	stockDefault   = `default_runtime_name = "runc"`
	guardedDefault = `default_runtime_name = "gpuguard"`
)

// This test runs once in each of two boots. The first boot ends in PressPowerButton, which does not return.
func TestInstallRebootUpgradeAndUninstall(t *testing.T) {
	n := suite.Node(t)
	if node.Reboots() == 0 {
		install(t, n)
		workload := checkNodeAndStartWorkload(t, n, "first")
		workload.AssertSavesOnDeletion(t)
		node.PressPowerButton(t)
	}

	// After the reboot, everything still works, and kubelet has started without a restart.
	workload := checkNodeAndStartWorkload(t, n, "second")
	for _, unit := range []string{"gpuguard-gate.socket", "gpuguard-gate.service"} {
		assert.Less(t, activeSince(t, unit), activeSince(t, "kubelet.service"), "%s must start before kubelet", unit)
	}
	assert.Equal(t, "0\n", node.Must(t, node.Run, "systemctl", "show", "--value", "--property=NRestarts", "kubelet"))

	// The workload stays fenced across an upgrade.
	node.Must(t, installtest.Dpkg, "--install", installtest.Deb(node.NextRelease))
	assert.Contains(t, node.Must(t, installtest.Gpuguard, "--version"), node.NextRelease)
	node.Must(t, node.Run, "systemctl", "restart", "containerd")
	installtest.RequireHealthy(t, installtest.Program)
	workload.AssertFenced(t)

	// gpuguard cannot be removed while it is the default runtime, or while a pod still uses it.
	_, err := installtest.Gpuguard(t.Context(), "uninstall", "--restart")
	require.ErrorContains(t, err, `default_runtime_name is "gpuguard"`)
	replaceInContainerdConfig(t, guardedDefault, stockDefault)
	_, err = installtest.Dpkg(t.Context(), "--remove", "gpuguard")
	require.ErrorContains(t, err, "these still run under gpuguard: default/second")

	workload.AssertSavesOnDeletion(t)
	uninstall(t, n)
}

// install saves the node's configuration, installs gpuguard and makes it the default runtime.
func install(t *testing.T, n *node.Node) {
	t.Helper()
	original, err := json.Marshal(installtest.SnapshotConfig(t))
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(originalConfigFile, original, 0o600))

	node.Must(t, installtest.Dpkg, "--install", installtest.Deb(node.Release))
	t.Log(node.Must(t, installtest.Gpuguard, "install", "--restart", timeoutFlag))
	require.NoError(t, n.WaitKubelet(t.Context()))

	replaceInContainerdConfig(t, stockDefault, guardedDefault)
	node.Must(t, node.Run, "systemctl", "restart", "containerd")
	assert.Contains(t, node.Must(t, installtest.Gpuguard, "install", "--restart", timeoutFlag), "Nothing to change.")
}

// checkNodeAndStartWorkload checks that a pull that does not fit is refused, that a new workload is fenced,
// and that "gpuguard doctor" finds no problem. It returns the workload, which is still running.
func checkNodeAndStartWorkload(t *testing.T, n *node.Node, name string) installtest.Workload {
	t.Helper()
	installtest.AssertOversizedPullIsRefused(t, n, installtest.Program, "huge-"+name)
	workload := installtest.StartWorkload(t, n, name)
	workload.AssertFenced(t)
	installtest.RequireHealthy(t, installtest.Program)
	return workload
}

// uninstall removes gpuguard. It checks that the node has its original configuration and can still run a pod.
func uninstall(t *testing.T, n *node.Node) {
	t.Helper()
	n.RequireNoLeftovers(t)
	t.Log(node.Must(t, installtest.Gpuguard, "uninstall", "--restart", timeoutFlag))
	node.Must(t, installtest.Dpkg, "--purge", "gpuguard")

	text, err := os.ReadFile(originalConfigFile)
	require.NoError(t, err)
	var original map[string]string
	require.NoError(t, json.Unmarshal(text, &original))
	assert.Equal(t, original, installtest.SnapshotConfig(t))

	inhibitDelay := node.Must(t, node.Run, "busctl", "get-property",
		"org.freedesktop.login1", "/org/freedesktop/login1", "org.freedesktop.login1.Manager", "InhibitDelayMaxUSec")
	assert.Equal(t, "t 5000000\n", inhibitDelay, "logind must be back at its default of 5 s")

	require.NoError(t, n.WaitKubelet(t.Context()))
	n.RunPod(t, node.Pod("stock", node.Stock, node.Container("main")))
}

func replaceInContainerdConfig(t *testing.T, oldText, newText string) {
	t.Helper()
	content, err := os.ReadFile(node.ContainerdConfigFile)
	require.NoError(t, err)
	edited := strings.Replace(string(content), oldText, newText, 1)
	require.NoError(t, node.WriteFile(node.ContainerdConfigFile, edited))
}

// activeSince returns the time after boot at which a systemd unit became active.
func activeSince(t *testing.T, unit string) (microseconds int64) {
	t.Helper()
	output := node.Must(t, node.Run, "systemctl", "show", "--value", "--property=ActiveEnterTimestampMonotonic", unit)
	require.NoError(t, json.Unmarshal([]byte(output), &microseconds))
	require.Positive(t, microseconds)
	return microseconds
}
