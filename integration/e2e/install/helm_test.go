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
	chartProgram   = "/usr/local/bin/gpuguard"
	installerImage = "registry.test/gpuguard-installer"
)

func helmWith(t *testing.T) node.Exec {
	t.Helper()
	program := node.Tool(t, "bin/helm")
	return func(ctx context.Context, args ...string) (string, error) {
		return node.Run(ctx, append([]string{program}, args...)...)
	}
}

// buildImages has a real dockerd build the shipped Dockerfile, and hands the images to containerd.
func buildImages(t *testing.T) {
	t.Helper()
	dir := t.TempDir()
	host := "--host=unix://" + dir + "/sock"
	dockerd := exec.Command("dockerd", host, "--data-root="+dir+"/data", "--exec-root=/run/docker", "--pidfile="+dir+"/pid",
		"--containerd=/run/containerd/containerd.sock", "--iptables=false", "--ip-forward=false", "--bridge=none", "--storage-driver=vfs")
	require.NoError(t, dockerd.Start())
	defer func() { assert.NoError(t, errors.Join(dockerd.Process.Signal(syscall.SIGTERM), dockerd.Wait())) }()
	require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "dockerd", func() error {
		_, err := node.Run(t.Context(), "docker", host, "version")
		return err
	}))
	for _, version := range []string{node.Release, node.NextRelease} {
		node.Must(t, node.Run, "docker", host, "build", "--build-arg", "TARGETARCH="+runtime.GOARCH, "--tag", installerImage+":"+version, node.Dist(version)+"/image")
		node.Must(t, node.Run, "docker", host, "save", "--output", dir+"/image.tar", installerImage+":"+version)
		node.Must(t, node.Run, "ctr", "--namespace=k8s.io", "images", "import", dir+"/image.tar")
		later(t, node.Run, "ctr", "--namespace=k8s.io", "images", "remove", installerImage+":"+version)
	}
}

func awaitLog(t *testing.T, component, container, text string) error {
	t.Helper()
	return node.Eventually(t.Context(), node.Timeout(), text, func() error {
		log, err := kubectl(t.Context(), "logs", "--container="+container, "--selector=app.kubernetes.io/component="+component)
		if !strings.Contains(log, text) {
			return errors.Join(errors.New(log), err)
		}
		return nil
	})
}

func TestTheChartFromInstallToCleanUp(t *testing.T) {
	n := suite.Node(t)
	helm := helmWith(t)
	before := installtest.Configuration(t)
	buildImages(t)
	n.RunController(t, "kube-controller-manager", "--controllers=daemonset,job,garbagecollector,root-ca-cert-publisher", node.RootCAFlag)
	n.RunController(t, "kube-scheduler")
	node.Must(t, kubectl, "label", "node", node.Name, "nvidia.com/gpu.present=true")
	node.Must(t, kubectl, "taint", "node", node.Name, "startup-taint.cluster-autoscaler.kubernetes.io/gpuguard:NoSchedule", "mine=yes:PreferNoSchedule")
	later(t, kubectl, "taint", "node", node.Name, "mine-")
	upgrade := func(flags ...string) {
		t.Helper()
		node.Must(t, helm, append([]string{"upgrade", "--install", "gpuguard", node.Source("packaging/helm/gpuguard"), "--reuse-values"}, flags...)...)
	}
	rolledOut := func() {
		t.Helper()
		_, err := kubectl(t.Context(), "rollout", "status", "daemonset/gpuguard")
		log, _ := kubectl(t.Context(), "logs", "daemonset/gpuguard", "--container=install")
		require.NoError(t, err, log)
	}
	isReady := func(node *corev1.Node) bool { return node.Labels["gpuguard.io/ready"] == "true" }

	upgrade("--set", "image.repository="+installerImage+",image.tag="+node.Release+",fence.mode=audit", "--set-json", "extraEnv="+node.APIEnvironment,
		"--set-json", `settings={"fence.exempt_namespaces": ["gpu-operator", "a $(NODE_NAME)"], "reserve.keep_recent": 90}`)
	rolledOut()
	require.NoError(t, n.WaitNode(t.Context(), "have the label and only its own taint", func(node *corev1.Node) bool {
		return isReady(node) && len(node.Spec.Taints) == 1 && node.Spec.Taints[0].Key == "mine"
	}))
	require.NoError(t, n.AwaitKubelet(t.Context()))
	installtest.RequireHealthy(t, chartProgram)
	settings := node.Must(t, node.Run, chartProgram, "config", "check")
	assert.Contains(t, settings, "mode = 'audit'\nexempt_namespaces = ['gpu-operator', 'a $(NODE_NAME)']")
	assert.Contains(t, settings, "keep_recent = '1m30s'")

	pids := daemonPIDs(t)
	upgrade("--set", "fence.mode=enforce")
	rolledOut()
	job := installtest.Start(t, n, "charted")
	job.AssertFenced(t)
	installtest.AssertKubeletsPullIsRefused(t, n, chartProgram, "huge-charted")
	agent := installtest.MainPID(t, "gpuguard-agent")
	upgrade("--set", "image.tag="+node.NextRelease)
	rolledOut()
	assert.Contains(t, node.Must(t, node.Run, chartProgram, "--version"), node.NextRelease)
	assert.NotEqual(t, agent, installtest.MainPID(t, "gpuguard-agent"))
	assert.Equal(t, pids, daemonPIDs(t), "neither a mode nor an upgrade restarts them")

	// An upgrade that fails leaves the binaries that worked.
	upgrade("--set", "image.tag="+node.Release+",fromHandler=missing")
	require.NoError(t, awaitLog(t, "installer", "install", "Trying again in"))
	assert.Contains(t, node.Must(t, node.Run, chartProgram, "--version"), node.NextRelease)
	upgrade("--set", "image.tag="+node.NextRelease+",fromHandler=")
	rolledOut()

	// As when the label that selects the node goes.
	installed := installtest.Configuration(t)
	node.Must(t, kubectl, "label", "node", node.Name, "nvidia.com/gpu.present-")
	node.Must(t, kubectl, "wait", "--for=delete", "--timeout=2m", "pods", "--selector=app.kubernetes.io/component=installer")
	assert.Equal(t, installed, installtest.Configuration(t), "deleting the pod uninstalls nothing")
	installtest.RequireHealthy(t, chartProgram)
	job.AssertFenced(t)

	upgrade("--set", "cleanup.nodes={"+node.Name+"}")
	node.Must(t, kubectl, "label", "node", node.Name, "nvidia.com/gpu.present=true")
	require.NoError(t, awaitLog(t, "cleanup", "uninstall", "these still run under gpuguard: default/charted"))
	require.NoError(t, n.WaitNode(t.Context(), "take no more pods of the class", func(node *corev1.Node) bool { return !isReady(node) }))
	job.AssertSavesOnDeletion(t)
	node.Must(t, kubectl, "wait", "--for=condition=Complete", "--timeout=2m", "jobs", "--selector=app.kubernetes.io/component=cleanup")
	assert.Empty(t, node.Must(t, kubectl, "get", "pods", "--output=name", "--selector=app.kubernetes.io/component=installer"))
	node.Must(t, helm, "uninstall", "gpuguard")
	node.Must(t, kubectl, "delete", "pods", "--all")
	assert.Equal(t, before, installtest.Configuration(t))
	_, err := os.Stat(chartProgram)
	require.ErrorIs(t, err, os.ErrNotExist)
	require.NoError(t, n.AwaitKubelet(t.Context()))
}

func TestTheChartsValues(t *testing.T) {
	suite.Node(t)
	helm, chart := helmWith(t), node.Source("packaging/helm/gpuguard")
	const image = "image.repository=example.test/gpuguard,image.tag=1.0.0"
	node.Must(t, helm, "lint", "--strict", chart, "--set", image)
	for values, want := range map[string]string{
		"fence.mode=audit":          "set image.repository",
		image + ",fence.mode=on":    "/fence/mode",
		image + ",nodeselector.a=b": "nodeselector",
		image + ",hostPrefix=opt":   "/hostPrefix",
	} {
		assert.Contains(t, refused(t, helm, "template", chart, "--set", values), want)
	}
	// YAML reads a bare off as false.
	values := writeFiles(t, map[string]string{"values.yaml": "fence: {mode: off}\ncheckpoint: {mode: 'off'}\nnodeSelector: {nvidia.com/gpu.present: null, pool: gpu}\n"})
	rendered := node.Must(t, helm, "template", chart, "--set", image, "--values", values+"/values.yaml")
	assert.Regexp(t, `--without=fence\s+- --set=reserve.mode=enforce\s+- --without=checkpoint`, rendered)
	assert.NotContains(t, rendered, "kind: RuntimeClass")
	assert.NotContains(t, rendered, "gpu.present")
	assert.Contains(t, node.Must(t, helm, "template", chart, "--set", image), "scheduling:\n  nodeSelector:\n    gpuguard.io/ready: \"true\"")
}
