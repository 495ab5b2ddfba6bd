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

// overrideUnit adds to a service until the test ends.
func overrideUnit(t *testing.T, unit, settings string) {
	t.Helper()
	dir := node.UnitDir + "/" + unit + ".service.d"
	later(t, node.Run, "sh", "-c", `rm -r "$0" && systemctl daemon-reload`, dir)
	require.NoError(t, node.WriteFile(dir+"/test.conf", "[Service]\n"+settings+"\n"))
	node.Must(t, systemctl, "daemon-reload")
}

func assertNodeWorksWithoutGpuguard(t *testing.T, n *node.Node) {
	t.Helper()
	for _, unit := range []string{"gpuguard-agent", "gpuguard-gate", "gpuguard-gate.socket"} {
		state, _ := systemctl(t.Context(), "is-active", unit)
		enabled, _ := systemctl(t.Context(), "is-enabled", unit)
		assert.Equal(t, "inactive\ndisabled\n", state+enabled, unit)
	}
	require.NoError(t, n.AwaitKubelet(t.Context()))
	pod := node.Pod("plain", node.Stock, node.Container("main"))
	pod.Spec.RuntimeClassName = nil
	n.RunPods(t, pod)
}

func TestADaemonThatDoesNotComeBackIsRolledBack(t *testing.T) {
	for unit, file := range map[string]string{"containerd": node.ContainerdConfigFile, "kubelet": node.BareKubeletConfig} {
		t.Run(unit, func(t *testing.T) {
			n := withPackage(t)
			overrideUnit(t, unit, "ExecStartPre=sh -c '! grep -q BEGIN.gpuguard "+file+"'")
			before := installtest.Configuration(t)
			assert.Regexp(t, "restart "+unit+".service .*all changes were rolled back", refused(t, gpuguard, "install", "--restart"))
			assert.Equal(t, before, installtest.Configuration(t))
			assertNodeWorksWithoutGpuguard(t, n)
		})
	}
}

func TestAnEarlierRunsUntriedLinesAreRolledBackToo(t *testing.T) {
	withPackage(t)
	overrideUnit(t, "containerd", "ExecStartPre=sh -c '! grep -q BEGIN.gpuguard "+node.ContainerdConfigFile+"'")
	node.Must(t, gpuguard, "install")
	assert.Contains(t, refused(t, gpuguard, "install", "--restart"), "rolled back")
	assert.Equal(t, node.BareContainerdConfig(), read(t, node.ContainerdConfigFile))
	assert.Equal(t, "active\n", node.Must(t, systemctl, "is-active", "containerd"))
}

// The file that is edited is not the one that containerd reads, which only CRI can tell.
func TestAHandlerThatDoesNotAppearIsRolledBack(t *testing.T) {
	n := withPackage(t)
	other := t.TempDir() + "/config.toml"
	require.NoError(t, node.WriteFile(other, node.BareContainerdConfig()))
	assert.Contains(t, refused(t, gpuguard, "install", "--restart", "--timeout=8s", "--containerd-config", other), "containerd does not have the handler")
	assert.Equal(t, node.BareContainerdConfig(), read(t, other))
	assertNodeWorksWithoutGpuguard(t, n)
}

func TestAnInterruptRollsBack(t *testing.T) {
	n := withPackage(t)
	reached := t.TempDir() + "/reached"
	overrideUnit(t, "kubelet", "ExecStartPre=sh -c '! grep -q BEGIN.gpuguard "+node.BareKubeletConfig+" || { touch "+reached+"; exec sleep 1000; }'")
	before := installtest.Configuration(t)
	command := exec.CommandContext(t.Context(), installtest.Program, "install", "--restart")
	var output strings.Builder
	command.Stderr = &output
	require.NoError(t, command.Start())
	require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "kubelet's restart", func() error { _, err := os.Stat(reached); return err }))
	assert.Contains(t, refused(t, gpuguard, "uninstall"), "another gpuguard install or uninstall is running")
	require.NoError(t, command.Process.Signal(syscall.SIGTERM))
	require.Error(t, command.Wait())
	assert.Contains(t, output.String(), "all changes were rolled back")
	assert.Equal(t, before, installtest.Configuration(t))
	assertNodeWorksWithoutGpuguard(t, n)
}

func TestARestartThatWouldEndThePodsIsRefused(t *testing.T) {
	withPackage(t)
	overrideUnit(t, "containerd", "KillMode=control-group")
	before, pids := installtest.Configuration(t), daemonPIDs(t)
	assert.Contains(t, refused(t, gpuguard, "install", "--restart"), "KillMode=control-group, so a restart would end every pod")
	assert.Equal(t, before, installtest.Configuration(t))
	assert.Equal(t, pids, daemonPIDs(t))
}

// A proxy stands in for SOCI's image service, and kubelet has it in a drop-in, as on EKS.
func TestATakenImageEndpointGoesBehindTheGate(t *testing.T) {
	n := suite.Node(t)
	const soci, dropIns = "/run/soci/soci.sock", "/run/kubelet.conf.d"
	conn, err := containerd.Dial("/run/containerd/containerd.sock")
	require.NoError(t, err)
	var pulls atomic.Int32
	proxy := gatetest.ImageServiceOnly(conn, func(*cri.PullImageRequest) { pulls.Add(1) })
	listener, err := socket.Listen(t.Context(), soci)
	require.NoError(t, err)
	go func() { _ = proxy.Serve(listener) }()
	t.Cleanup(proxy.Stop)
	require.NoError(t, node.WriteFile(dropIns+"/40-nodeadm.conf", `{"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration", "imageServiceEndpoint": "unix://`+soci+`"}`))
	replaceFile(t, node.KubeletFlagsFile, "EXTRA=--config-dir="+dropIns, "kubelet")
	before := installtest.Snapshot(t, dropIns)
	t.Cleanup(func() { assert.Equal(t, before, installtest.Snapshot(t, dropIns)) })
	withPackage(t)
	withRuntimeClass(t)

	node.Must(t, gpuguard, "install", "--restart")
	assert.Contains(t, node.Must(t, gpuguard, "install", "--restart"), "Nothing to change.", "the second run remembers the endpoint")
	require.NoError(t, n.AwaitKubelet(t.Context()))
	installtest.AssertKubeletsPullIsRefused(t, n, installtest.Program, "huge-lazy")
	require.Zero(t, pulls.Load())
	require.NoError(t, n.PushImage("lazy"))
	container := node.Container("main")
	container.Image = node.Image("lazy")
	n.RunPods(t, node.Pod("lazy", node.Guarded, container))
	assert.EqualValues(t, 1, pulls.Load())
}

func TestAKubeletWithAFlagIsLeftToTheOperator(t *testing.T) {
	withPackage(t)
	t.Run("that names another service", func(t *testing.T) {
		replaceFile(t, node.KubeletFlagsFile, "EXTRA=--image-service-endpoint=unix:///run/containerd/containerd.sock", "kubelet")
		kubelets := read(t, node.BareKubeletConfig)
		assert.Contains(t, node.Must(t, gpuguard, "install", "--restart"), "To do: kubelet's flag overrides its files")
		assert.Equal(t, kubelets, read(t, node.BareKubeletConfig))
		assert.Contains(t, refused(t, gpuguard, "install", "--strict"), "not every job is in force")
	})
	t.Run("that names the gate", func(t *testing.T) {
		replaceFile(t, node.KubeletFlagsFile, "EXTRA=--image-service-endpoint=unix:///run/gpuguard/gate.sock", "kubelet")
		assert.Contains(t, node.Must(t, gpuguard, "install", "--restart"), "Nothing to change.")
		assert.Contains(t, refused(t, gpuguard, "uninstall", "--restart"), "that the installer did not write")
		assert.Contains(t, refused(t, dpkg, "--remove", "gpuguard"), "that the installer did not write")
	})
}

func TestOfflineBeforeTheDaemonsStart(t *testing.T) {
	n := withPackage(t)
	withRuntimeClass(t)
	node.Must(t, systemctl, "stop", "kubelet", "containerd")
	assert.Contains(t, refused(t, gpuguard, "install"), "no containerd is running")
	node.Must(t, systemctl, "start", "containerd")
	assert.Contains(t, node.Must(t, gpuguard, "install", "--offline"), "To do: restart containerd", "as in cloud-init")
	node.Must(t, systemctl, "stop", "containerd")
	node.Must(t, gpuguard, "uninstall")
	assert.NotContains(t, node.Must(t, gpuguard, "install", "--offline"), "To do")
	node.Must(t, systemctl, "start", "containerd", "kubelet")
	require.NoError(t, n.AwaitKubelet(t.Context()))
	installtest.RequireHealthy(t, installtest.Program)
	installtest.Start(t, n, "first").AssertFenced(t)
}

// nvidia-ctk and kubeadm write their files anew, with no comments.
func TestRemovalAfterTheMarksAreLost(t *testing.T) {
	withPackage(t)
	containerds, kubelets := read(t, node.ContainerdConfigFile), read(t, node.BareKubeletConfig)
	node.Must(t, gpuguard, "install", "--restart")
	node.Must(t, node.Run, "sed", "-i", "/^# .* gpuguard/d", node.ContainerdConfigFile, node.BareKubeletConfig)
	assert.Contains(t, node.Must(t, gpuguard, "install", "--restart"), "stays as it is")
	node.Must(t, node.Run, "sed", "-i", "/^# .* gpuguard/d", node.BareKubeletConfig)
	node.Must(t, gpuguard, "uninstall", "--restart")
	assert.Equal(t, containerds, read(t, node.ContainerdConfigFile))
	assert.Equal(t, kubelets, read(t, node.BareKubeletConfig))
}

// Docker's package of containerd ships it so.
func TestThePackageLeavesANodeWithoutCRI(t *testing.T) {
	withPackage(t)
	later(t, systemctl, "restart", "containerd")
	replaceFile(t, node.ContainerdConfigFile, "disabled_plugins = ['cri']\n")
	node.Must(t, systemctl, "restart", "containerd")
	assert.Contains(t, refused(t, gpuguard, "install"), "CRI plugin is off")
	node.Must(t, dpkg, "--remove", "gpuguard")
}
