package install

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/gpuguard/gpuguard/integration/installtest"
	"github.com/gpuguard/gpuguard/integration/node"
)

const (
	// chartProgram is the path at which the chart installs the gpuguard binary on the node.
	chartProgram   = "/usr/local/bin/gpuguard"
	installerImage = "registry.test/gpuguard-installer"

	selectInstaller = "--selector=app.kubernetes.io/component=installer"
	selectCleanup   = "--selector=app.kubernetes.io/component=cleanup"
)

// helmCommand returns an Exec that runs helm from the tool cache.
func helmCommand(t *testing.T) node.Exec {
	t.Helper()
	program := node.Tool(t, "bin/helm")
	return func(ctx context.Context, args ...string) (string, error) {
		return node.Run(ctx, append([]string{program}, args...)...)
	}
}

// buildInstallerImages builds the image of both releases from the shipped Dockerfile with a real dockerd, and imports
// the images into containerd.
func buildInstallerImages(t *testing.T) {
	t.Helper()
	dir := t.TempDir()
	hostFlag := "--host=unix://" + dir + "/sock"
	dockerd := exec.Command("dockerd", hostFlag,
		"--data-root="+dir+"/data",
		"--exec-root=/run/docker",
		"--pidfile="+dir+"/pid",
		"--containerd=/run/containerd/containerd.sock",
		"--iptables=false",
		"--ip-forward=false",
		"--bridge=none",
		"--storage-driver=vfs")
	require.NoError(t, dockerd.Start())
	defer func() {
		assert.NoError(t, dockerd.Process.Signal(syscall.SIGTERM))
		assert.NoError(t, dockerd.Wait())
	}()
	require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "dockerd to start", func() error {
		_, err := node.Run(t.Context(), "docker", hostFlag, "version")
		return err
	}))

	archive := dir + "/image.tar"
	for _, version := range []string{node.Release, node.NextRelease} {
		image := installerImage + ":" + version
		node.Must(t, node.Run, "docker", hostFlag, "build",
			"--build-arg", "TARGETARCH="+runtime.GOARCH, "--tag", image, node.Dist(version)+"/image")
		node.Must(t, node.Run, "docker", hostFlag, "save", "--output", archive, image)
		node.Must(t, node.Run, "ctr", "--namespace=k8s.io", "images", "import", archive)
		runOnCleanup(t, node.Run, "ctr", "--namespace=k8s.io", "images", "remove", image)
	}
}

// waitForLog waits until the log of a container in the selected pods contains the text.
func waitForLog(t *testing.T, selectorFlag, container, text string) {
	t.Helper()
	require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "the log message: "+text, func() error {
		log, err := kubectl(t.Context(), "logs", "--container="+container, selectorFlag)
		if !strings.Contains(log, text) {
			return errors.Join(errors.New(log), err)
		}
		return nil
	}))
}

// waitForRollout waits until the installer's DaemonSet has rolled out. On failure it prints the installer's log.
func waitForRollout(t *testing.T) {
	t.Helper()
	_, err := kubectl(t.Context(), "rollout", "status", "daemonset/gpuguard")
	log, _ := kubectl(t.Context(), "logs", "daemonset/gpuguard", "--container=install")
	require.NoError(t, err, log)
}

func hasReadyLabel(kubeNode *corev1.Node) bool {
	return kubeNode.Labels["gpuguard.io/ready"] == "true"
}

func TestChartFromInstallToCleanup(t *testing.T) {
	n := suite.Node(t)
	helm := helmCommand(t)
	before := installtest.SnapshotConfig(t)
	buildInstallerImages(t)
	n.RunController(t, "kube-controller-manager",
		"--controllers=daemonset,job,garbagecollector,root-ca-cert-publisher", node.RootCAFlag)
	n.RunController(t, "kube-scheduler")
	node.Must(t, kubectl, "label", "node", node.Name, "nvidia.com/gpu.present=true")
	node.Must(t, kubectl, "taint", "node", node.Name,
		"startup-taint.cluster-autoscaler.kubernetes.io/gpuguard:NoSchedule", "mine=yes:PreferNoSchedule")
	runOnCleanup(t, kubectl, "taint", "node", node.Name, "mine-")
	helmUpgrade := func(flags ...string) {
		t.Helper()
		args := []string{"upgrade", "--install", "gpuguard", node.Source("packaging/helm/gpuguard"), "--reuse-values"}
		node.Must(t, helm, append(args, flags...)...)
	}

	// Install the chart with the fence in audit mode.
	helmUpgrade(
		"--set", "image.repository="+installerImage+",image.tag="+node.Release+",fence.mode=audit",
		"--set-json", "extraEnv="+node.APIEnvironment,
		"--set-json", `settings={"fence.exempt_namespaces": ["gpu-operator", "a $(NODE_NAME)"], "reserve.keep_recent": 90}`)
	waitForRollout(t)
	require.NoError(t, n.WaitNode(t.Context(), "get the ready label and lose only the startup taint", func(kubeNode *corev1.Node) bool {
		taints := kubeNode.Spec.Taints
		return hasReadyLabel(kubeNode) && len(taints) == 1 && taints[0].Key == "mine"
	}))
	require.NoError(t, n.WaitKubelet(t.Context()))
	installtest.RequireHealthy(t, chartProgram)
	config := node.Must(t, node.Run, chartProgram, "config", "check")
	assert.Contains(t, config, "mode = 'audit'\nexempt_namespaces = ['gpu-operator', 'a $(NODE_NAME)']")
	assert.Contains(t, config, "keep_recent = '1m30s'")

	// Change the mode to enforce.
	pids := readDaemonPIDs(t)
	helmUpgrade("--set", "fence.mode=enforce")
	waitForRollout(t)
	workload := installtest.StartWorkload(t, n, "charted")
	workload.AssertFenced(t)
	installtest.AssertOversizedPullIsRefused(t, n, chartProgram, "huge-charted")

	// Upgrade to the next release.
	agentPID := installtest.MainPID(t, "gpuguard-agent")
	helmUpgrade("--set", "image.tag="+node.NextRelease)
	waitForRollout(t)
	assert.Contains(t, node.Must(t, node.Run, chartProgram, "--version"), node.NextRelease)
	assert.NotEqual(t, agentPID, installtest.MainPID(t, "gpuguard-agent"))
	assert.Equal(t, pids, readDaemonPIDs(t), "a mode change or an upgrade must not restart containerd or kubelet")

	// An upgrade that fails keeps the working binaries.
	helmUpgrade("--set", "image.tag="+node.Release+",fromHandler=missing")
	waitForLog(t, selectInstaller, "install", "Trying again in")
	assert.Contains(t, node.Must(t, node.Run, chartProgram, "--version"), node.NextRelease)
	helmUpgrade("--set", "image.tag="+node.NextRelease+",fromHandler=")
	waitForRollout(t)

	// Remove the label that the DaemonSet selects nodes by, so that the installer pod is deleted.
	installed := installtest.SnapshotConfig(t)
	node.Must(t, kubectl, "label", "node", node.Name, "nvidia.com/gpu.present-")
	node.Must(t, kubectl, "wait", "--for=delete", "--timeout=2m", "pods", selectInstaller)
	assert.Equal(t, installed, installtest.SnapshotConfig(t), "deleting the installer pod must not uninstall gpuguard")
	installtest.RequireHealthy(t, chartProgram)
	workload.AssertFenced(t)

	// The cleanup Job uninstalls gpuguard, but only after the last pod that uses gpuguard is gone.
	helmUpgrade("--set", "cleanup.nodes={"+node.Name+"}")
	node.Must(t, kubectl, "label", "node", node.Name, "nvidia.com/gpu.present=true")
	waitForLog(t, selectCleanup, "uninstall", "these still run under gpuguard: default/charted")
	require.NoError(t, n.WaitNode(t.Context(), "lose the ready label", func(kubeNode *corev1.Node) bool {
		return !hasReadyLabel(kubeNode)
	}))
	workload.AssertSavesOnDeletion(t)
	node.Must(t, kubectl, "wait", "--for=condition=Complete", "--timeout=2m", "jobs", selectCleanup)
	assert.Empty(t, node.Must(t, kubectl, "get", "pods", "--output=name", selectInstaller))

	node.Must(t, helm, "uninstall", "gpuguard")
	node.Must(t, kubectl, "delete", "pods", "--all")
	assert.Equal(t, before, installtest.SnapshotConfig(t))
	_, err := os.Stat(chartProgram)
	require.ErrorIs(t, err, os.ErrNotExist)
	require.NoError(t, n.WaitKubelet(t.Context()))
}

func TestChartValues(t *testing.T) {
	suite.Node(t)
	helm := helmCommand(t)
	chart := node.Source("packaging/helm/gpuguard")
	const imageValues = "image.repository=example.test/gpuguard,image.tag=1.0.0"
	node.Must(t, helm, "lint", "--strict", chart, "--set", imageValues)

	wantErrorByValues := map[string]string{
		"fence.mode=audit":                "set image.repository",
		imageValues + ",fence.mode=on":    "/fence/mode",
		imageValues + ",nodeselector.a=b": "nodeselector",
		imageValues + ",hostPrefix=opt":   "/hostPrefix",
	}
	for values, wantError := range wantErrorByValues {
		assert.Contains(t, mustFail(t, helm, "template", chart, "--set", values), wantError)
	}

	// YAML parses an unquoted off as false. The chart must accept both forms.
	dir := writeFiles(t, map[string]string{
		"values.yaml": "fence: {mode: off}\ncheckpoint: {mode: 'off'}\nnodeSelector: {nvidia.com/gpu.present: null, pool: gpu}\n",
	})
	rendered := node.Must(t, helm, "template", chart, "--set", imageValues, "--values", dir+"/values.yaml")
	assert.Regexp(t, `--without=fence\s+- --set=reserve.mode=enforce\s+- --without=checkpoint`, rendered)
	assert.NotContains(t, rendered, "kind: RuntimeClass")
	assert.NotContains(t, rendered, "gpu.present")

	withDefaults := node.Must(t, helm, "template", chart, "--set", imageValues)
	assert.Contains(t, withDefaults, "scheduling:\n  nodeSelector:\n    gpuguard.io/ready: \"true\"")
}
