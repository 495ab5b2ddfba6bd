package install

import (
	"os"
	"os/exec"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuguard/gpuguard/integration/gatetest"
	"github.com/gpuguard/gpuguard/integration/installtest"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/containerd"
	"github.com/gpuguard/gpuguard/internal/socket"
)

// overrideUnit adds a setting to the [Service] section of a systemd service until the test ends.
func overrideUnit(t *testing.T, unit, setting string) {
	t.Helper()
	dir := node.UnitDir + "/" + unit + ".service.d"
	runOnCleanup(t, node.Run, "sh", "-c", `rm -r "$0" && systemctl daemon-reload`, dir)
	require.NoError(t, node.WriteFile(dir+"/test.conf", "[Service]\n"+setting+"\n"))
	node.Must(t, systemctl, "daemon-reload")
}

// failUnitOnceConfigured makes a systemd service fail to start while its config file contains gpuguard's block.
func failUnitOnceConfigured(t *testing.T, unit, configPath string) {
	t.Helper()
	overrideUnit(t, unit, "ExecStartPre=sh -c '! grep -q BEGIN.gpuguard "+configPath+"'")
}

// assertNodeWorksWithoutGpuguard checks that gpuguard's units are stopped and disabled, and that a pod still starts.
func assertNodeWorksWithoutGpuguard(t *testing.T, n *node.Node) {
	t.Helper()
	for _, unit := range []string{"gpuguard-agent", "gpuguard-gate", "gpuguard-gate.socket"} {
		state, _ := systemctl(t.Context(), "is-active", unit)
		enabled, _ := systemctl(t.Context(), "is-enabled", unit)
		assert.Equal(t, "inactive\ndisabled\n", state+enabled, unit)
	}

	require.NoError(t, n.WaitKubelet(t.Context()))
	pod := node.Pod("plain", node.Stock, node.Container("main"))
	pod.Spec.RuntimeClassName = nil
	n.RunPods(t, pod)
}

func TestInstallRollsBackWhenDaemonFailsToRestart(t *testing.T) {
	configByUnit := map[string]string{"containerd": node.ContainerdConfigFile, "kubelet": node.BareKubeletConfig}
	for unit, configPath := range configByUnit {
		t.Run(unit, func(t *testing.T) {
			n := installPackage(t)
			failUnitOnceConfigured(t, unit, configPath)
			before := installtest.SnapshotConfig(t)

			message := mustFail(t, gpuguard, "install", "--restart")
			assert.Regexp(t, "restart "+unit+".service .*all changes were rolled back", message)
			assert.Equal(t, before, installtest.SnapshotConfig(t))
			assertNodeWorksWithoutGpuguard(t, n)
		})
	}
}

func TestInstallAlsoRollsBackEarlierRunWithoutRestart(t *testing.T) {
	installPackage(t)
	failUnitOnceConfigured(t, "containerd", node.ContainerdConfigFile)
	node.Must(t, gpuguard, "install")

	assert.Contains(t, mustFail(t, gpuguard, "install", "--restart"), "rolled back")
	assert.Equal(t, node.BareContainerdConfig(), readFile(t, node.ContainerdConfigFile))
	assert.Equal(t, "active\n", node.Must(t, systemctl, "is-active", "containerd"))
}

// The installer edits a config file that containerd does not read. It can only detect that by querying CRI.
func TestInstallRollsBackWhenHandlerIsNotRegistered(t *testing.T) {
	n := installPackage(t)
	unusedConfig := t.TempDir() + "/config.toml"
	require.NoError(t, node.WriteFile(unusedConfig, node.BareContainerdConfig()))

	message := mustFail(t, gpuguard, "install", "--restart", "--timeout=8s", "--containerd-config", unusedConfig)
	assert.Contains(t, message, "containerd does not have the handler")
	assert.Equal(t, node.BareContainerdConfig(), readFile(t, unusedConfig))
	assertNodeWorksWithoutGpuguard(t, n)
}

func TestInstallRollsBackWhenInterrupted(t *testing.T) {
	n := installPackage(t)
	// When kubelet restarts with gpuguard's block in its config file, it creates the marker file and hangs.
	marker := t.TempDir() + "/reached"
	overrideUnit(t, "kubelet",
		"ExecStartPre=sh -c '! grep -q BEGIN.gpuguard "+node.BareKubeletConfig+" || { touch "+marker+"; exec sleep 1000; }'")
	before := installtest.SnapshotConfig(t)

	installer := exec.CommandContext(t.Context(), installtest.Program, "install", "--restart")
	var stderr strings.Builder
	installer.Stderr = &stderr
	require.NoError(t, installer.Start())
	require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "the installer to restart kubelet", func() error {
		_, err := os.Stat(marker)
		return err
	}))
	assert.Contains(t, mustFail(t, gpuguard, "uninstall"), "another gpuguard install or uninstall is running")

	require.NoError(t, installer.Process.Signal(syscall.SIGTERM))
	require.Error(t, installer.Wait())
	assert.Contains(t, stderr.String(), "all changes were rolled back")
	assert.Equal(t, before, installtest.SnapshotConfig(t))
	assertNodeWorksWithoutGpuguard(t, n)
}

func TestInstallRefusesRestartThatWouldKillPods(t *testing.T) {
	installPackage(t)
	overrideUnit(t, "containerd", "KillMode=control-group")
	before := installtest.SnapshotConfig(t)
	pids := readDaemonPIDs(t)

	message := mustFail(t, gpuguard, "install", "--restart")
	assert.Contains(t, message, "KillMode=control-group, so a restart would end every pod")
	assert.Equal(t, before, installtest.SnapshotConfig(t))
	assert.Equal(t, pids, readDaemonPIDs(t))
}

// A proxy simulates SOCI's image service. A drop-in file points kubelet to it, as on EKS.
func TestInstallPutsGateInFrontOfExistingImageService(t *testing.T) {
	n := suite.Node(t)
	const (
		sociSocket = "/run/soci/soci.sock"
		dropInDir  = "/run/kubelet.conf.d"
	)
	conn, err := containerd.Dial("/run/containerd/containerd.sock")
	require.NoError(t, err)
	var pulls atomic.Int32
	proxy := gatetest.ImageServiceOnly(conn, func(*cri.PullImageRequest) { pulls.Add(1) })
	listener, err := socket.Listen(t.Context(), sociSocket)
	require.NoError(t, err)
	go func() { _ = proxy.Serve(listener) }()
	t.Cleanup(proxy.Stop)

	const dropIn = `{"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration", ` +
		`"imageServiceEndpoint": "unix://` + sociSocket + `"}`
	require.NoError(t, node.WriteFile(dropInDir+"/40-nodeadm.conf", dropIn))
	replaceFile(t, node.KubeletFlagsFile, "EXTRA=--config-dir="+dropInDir, "kubelet")
	before := installtest.Snapshot(t, dropInDir)
	t.Cleanup(func() { assert.Equal(t, before, installtest.Snapshot(t, dropInDir)) })
	installPackage(t)
	createRuntimeClass(t)

	node.Must(t, gpuguard, "install", "--restart")
	assert.Contains(t, node.Must(t, gpuguard, "install", "--restart"), "Nothing to change.",
		"the second run must keep the original image service endpoint")
	require.NoError(t, n.WaitKubelet(t.Context()))
	installtest.AssertOversizedPullIsRefused(t, n, installtest.Program, "huge-lazy")
	require.Zero(t, pulls.Load())

	require.NoError(t, n.PushImage("lazy"))
	container := node.Container("main")
	container.Image = node.Image("lazy")
	n.RunPods(t, node.Pod("lazy", node.Guarded, container))
	assert.EqualValues(t, 1, pulls.Load())
}

func TestInstallDoesNotConfigureKubeletWithEndpointFlag(t *testing.T) {
	installPackage(t)
	t.Run("flag names another service", func(t *testing.T) {
		replaceFile(t, node.KubeletFlagsFile, "EXTRA=--image-service-endpoint=unix:///run/containerd/containerd.sock", "kubelet")
		kubeletConfig := readFile(t, node.BareKubeletConfig)
		assert.Contains(t, node.Must(t, gpuguard, "install", "--restart"), "To do: kubelet's flag overrides its files")
		assert.Equal(t, kubeletConfig, readFile(t, node.BareKubeletConfig))
		assert.Contains(t, mustFail(t, gpuguard, "install", "--strict"), "not every feature is active")
	})
	t.Run("flag names the gate", func(t *testing.T) {
		replaceFile(t, node.KubeletFlagsFile, "EXTRA=--image-service-endpoint=unix:///run/gpuguard/gate.sock", "kubelet")
		assert.Contains(t, node.Must(t, gpuguard, "install", "--restart"), "Nothing to change.")
		assert.Contains(t, mustFail(t, gpuguard, "uninstall", "--restart"), "that the installer did not write")
		assert.Contains(t, mustFail(t, dpkg, "--remove", "gpuguard"), "that the installer did not write")
	})
}

func TestInstallOfflineBeforeDaemonsStart(t *testing.T) {
	n := installPackage(t)
	createRuntimeClass(t)
	node.Must(t, systemctl, "stop", "kubelet", "containerd")
	assert.Contains(t, mustFail(t, gpuguard, "install"), "no containerd is running")

	// When cloud-init runs the installer, containerd can be running already while kubelet is not.
	node.Must(t, systemctl, "start", "containerd")
	assert.Contains(t, node.Must(t, gpuguard, "install", "--offline"), "To do: restart containerd")

	node.Must(t, systemctl, "stop", "containerd")
	node.Must(t, gpuguard, "uninstall")
	assert.NotContains(t, node.Must(t, gpuguard, "install", "--offline"), "To do")
	node.Must(t, systemctl, "start", "containerd", "kubelet")
	require.NoError(t, n.WaitKubelet(t.Context()))
	installtest.RequireHealthy(t, installtest.Program)
	installtest.StartWorkload(t, n, "first").AssertFenced(t)
}

// nvidia-ctk and kubeadm drop all comments when they rewrite a config file, including the comments that mark the
// beginning and the end of gpuguard's block.
func TestUninstallAfterMarkerCommentsWereRemoved(t *testing.T) {
	installPackage(t)
	containerdConfig := readFile(t, node.ContainerdConfigFile)
	kubeletConfig := readFile(t, node.BareKubeletConfig)
	node.Must(t, gpuguard, "install", "--restart")

	node.Must(t, node.Run, "sed", "-i", "/^# .* gpuguard/d", node.ContainerdConfigFile, node.BareKubeletConfig)
	assert.Contains(t, node.Must(t, gpuguard, "install", "--restart"), "stays as it is")

	node.Must(t, node.Run, "sed", "-i", "/^# .* gpuguard/d", node.BareKubeletConfig)
	node.Must(t, gpuguard, "uninstall", "--restart")
	assert.Equal(t, containerdConfig, readFile(t, node.ContainerdConfigFile))
	assert.Equal(t, kubeletConfig, readFile(t, node.BareKubeletConfig))
}

// Docker's containerd package ships a config file that disables the CRI plugin.
func TestPackageCanBeRemovedWhenCRIIsDisabled(t *testing.T) {
	installPackage(t)
	runOnCleanup(t, systemctl, "restart", "containerd")
	replaceFile(t, node.ContainerdConfigFile, "disabled_plugins = ['cri']\n")
	node.Must(t, systemctl, "restart", "containerd")

	assert.Contains(t, mustFail(t, gpuguard, "install"), "CRI plugin is off")
	node.Must(t, dpkg, "--remove", "gpuguard")
}
