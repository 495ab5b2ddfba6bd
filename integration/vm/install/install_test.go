//go:build vm

// Package install takes a virtual machine with no gpuguard through its whole life with the deb.
package install

import (
	"encoding/json"
	"errors"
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
	// atFirst has the configuration from before the installation, across the reboot.
	atFirst = "/root/configuration.json"
	timeout = "--timeout=10m"

	// A kubelet with no API server knows no RuntimeClass, so the operator makes the handler the default.
	stockDefault, guardedDefault = `default_runtime_name = "runc"`, `default_runtime_name = "gpuguard"`
)

func TestLifeOfANode(t *testing.T) {
	n := suite.Node(t)
	if node.Reboots() == 0 {
		install(t, n)
		useAllThreeJobs(t, n, "first").AssertSavesOnDeletion(t)
		node.PressPowerButton(t)
	}
	job := useAllThreeJobs(t, n, "second")
	for _, unit := range []string{"gpuguard-gate.socket", "gpuguard-gate.service"} {
		assert.Less(t, activeSince(t, unit), activeSince(t, "kubelet.service"), "%s comes before kubelet", unit)
	}
	assert.Equal(t, "0\n", node.Must(t, node.Run, "systemctl", "show", "--value", "--property=NRestarts", "kubelet"))

	node.Must(t, installtest.Dpkg, "--install", installtest.Deb(node.NextRelease))
	assert.Contains(t, node.Must(t, installtest.Gpuguard, "--version"), node.NextRelease)
	node.Must(t, node.Run, "systemctl", "restart", "containerd")
	installtest.RequireHealthy(t, installtest.Program)
	job.AssertFenced(t)
	_, err := installtest.Gpuguard(t.Context(), "uninstall", "--restart")
	require.ErrorContains(t, err, `default_runtime_name is "gpuguard"`)
	replaceDefault(t, guardedDefault, stockDefault)
	_, err = installtest.Dpkg(t.Context(), "--remove", "gpuguard")
	require.ErrorContains(t, err, "these still run under gpuguard: default/second")
	job.AssertSavesOnDeletion(t)
	uninstall(t, n)
}

func install(t *testing.T, n *node.Node) {
	t.Helper()
	configuration, err := json.Marshal(installtest.Configuration(t))
	require.NoError(t, errors.Join(err, os.WriteFile(atFirst, configuration, 0o600)))
	node.Must(t, installtest.Dpkg, "--install", installtest.Deb(node.Release))
	t.Log(node.Must(t, installtest.Gpuguard, "install", "--restart", timeout))
	require.NoError(t, n.AwaitKubelet(t.Context()))
	replaceDefault(t, stockDefault, guardedDefault)
	node.Must(t, node.Run, "systemctl", "restart", "containerd")
	assert.Contains(t, node.Must(t, installtest.Gpuguard, "install", "--restart", timeout), "Nothing to change.")
}

func useAllThreeJobs(t *testing.T, n *node.Node, name string) installtest.Workload {
	t.Helper()
	installtest.AssertKubeletsPullIsRefused(t, n, installtest.Program, "huge-"+name)
	job := installtest.Start(t, n, name)
	job.AssertFenced(t)
	installtest.RequireHealthy(t, installtest.Program)
	return job
}

func uninstall(t *testing.T, n *node.Node) {
	t.Helper()
	n.RequireNoLeftovers(t)
	t.Log(node.Must(t, installtest.Gpuguard, "uninstall", "--restart", timeout))
	node.Must(t, installtest.Dpkg, "--purge", "gpuguard")
	var original map[string]string
	text, err := os.ReadFile(atFirst)
	require.NoError(t, errors.Join(err, json.Unmarshal(text, &original)))
	assert.Equal(t, original, installtest.Configuration(t))
	assert.Equal(t, "t 5000000\n", node.Must(t, node.Run, "busctl", "get-property", "org.freedesktop.login1", "/org/freedesktop/login1", "org.freedesktop.login1.Manager", "InhibitDelayMaxUSec"))
	require.NoError(t, n.AwaitKubelet(t.Context()))
	n.RunPod(t, node.Pod("stock", node.Stock, node.Container("main")))
}

func replaceDefault(t *testing.T, old, wanted string) {
	t.Helper()
	text, err := os.ReadFile(node.ContainerdConfigFile)
	require.NoError(t, errors.Join(err, node.WriteFile(node.ContainerdConfigFile, strings.Replace(string(text), old, wanted, 1))))
}

func activeSince(t *testing.T, unit string) (microseconds int64) {
	t.Helper()
	require.NoError(t, json.Unmarshal([]byte(node.Must(t, node.Run, "systemctl", "show", "--value", "--property=ActiveEnterTimestampMonotonic", unit)), &microseconds))
	require.Positive(t, microseconds)
	return microseconds
}
