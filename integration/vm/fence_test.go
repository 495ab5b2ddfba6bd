//go:build vm

package vm

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuguard/gpuguard/integration/fencetest"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/cgroup"
	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

// reload has systemd apply its own idea of every cgroup again.
func reload(t *testing.T) {
	t.Helper()
	node.Must(t, node.Run, "systemctl", "daemon-reload")
	// It answers once it has worked through its queue of cgroups.
	node.Must(t, node.Run, "systemctl", "show", "--property=Version")
}

func TestAccessAndDenialSurviveAReload(t *testing.T) {
	n := suite.Node(t)
	t.Log("cgroup v2:", cgroup.Unified())
	pod := n.RunPod(t, node.Pod("reload", node.Guarded,
		node.WithGPUs(node.Container("plain", "workload", "pause", "plain-marker"), 1), node.WithGPUs(node.Privileged(node.Container("privileged")), 1)))
	group, err := cgroup.Of(node.Processes("plain-marker")[0])
	require.NoError(t, err)
	require.Regexp(t, `\.slice/cri-containerd-\w+\.scope$`, group.Path, "the systemd driver")

	own := fencetest.Allocated(t, pod.In["plain"])
	pods := append(fencetest.Allocated(t, pod.In["privileged"]), own...)
	check := func(t *testing.T) {
		t.Helper()
		fencetest.AssertExactly(t, pod.In["plain"], fencetest.Guarded(), fencetest.Nodes(own...))
		fencetest.AssertExactly(t, pod.In["privileged"], fencetest.Guarded(), fencetest.Nodes(pods...))
		shared := []inventory.DeviceNode{{Path: "/dev/nvidiactl", Major: inventory.Major, Minor: 255}}
		assert.Equal(t, fencetest.Paths(shared), fencetest.Opened(t, pod.In["plain"], shared))
	}
	t.Run("at first", check)
	reload(t)
	t.Run("after daemon-reload", check)
	node.Must(t, node.Run, "systemctl", "daemon-reexec")
	reload(t)
	t.Run("after daemon-reexec", check)
}

// With no pod, the rules are on a cgroup that systemd itself manages.
func TestAContainerOfCtrSurvivesAReload(t *testing.T) {
	n := suite.Node(t)
	_, err := n.Images.PullImage(t.Context(), &cri.PullImageRequest{Image: &cri.ImageSpec{Image: node.Image("base")}})
	require.NoError(t, err)
	ctr := func(ctx context.Context, args ...string) (string, error) {
		return node.Run(ctx, append([]string{"ctr", "--namespace=k8s.io"}, args...)...)
	}
	options := t.TempDir() + "/options.toml"
	require.NoError(t, node.WriteFile(options, "SystemdCgroup = true"))
	node.Must(t, ctr, "run", "--detach", "--null-io", "--privileged", "--runtime=io.containerd.gpuguard.v2", "--runtime-config-path="+options, "--cgroup=system.slice:ctr:alone",
		"--annotation=gpuguard.io/gpus=1", node.Image("base"), "alone")
	in := func(ctx context.Context, command ...string) (string, error) {
		return ctr(ctx, append([]string{"task", "exec", "--exec-id=probe", "alone"}, command...)...)
	}
	reload(t)
	assert.Equal(t, fencetest.Paths(fencetest.Nodes(node.GPUs[1])), fencetest.Opened(t, in, fencetest.Guarded()))
	node.Must(t, ctr, "task", "delete", "--force", "alone")
	assert.NoDirExists(t, cgroup.Mountpoint+"/devices/system.slice/ctr-alone.scope")
}

func TestNestedDocker(t *testing.T) {
	env := fencetest.UnderKubelet(suite.Node(t))
	env.Disturb = reload
	// As on Talos and Bottlerocket, whose kernels then show nobody a BPF program.
	require.NoError(t, node.WriteFile("/proc/sys/net/core/bpf_jit_harden", "2"))
	fencetest.NestedDocker(t, env)
}
