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

// reloadSystemd makes systemd apply its own settings to every cgroup again, and waits until it has done so.
func reloadSystemd(t *testing.T) {
	t.Helper()
	node.Must(t, node.Run, "systemctl", "daemon-reload")
	// systemd answers this query only after it has processed its queue of cgroups.
	node.Must(t, node.Run, "systemctl", "show", "--property=Version")
}

func TestFenceOfAPodSurvivesASystemdReload(t *testing.T) {
	n := suite.Node(t)
	t.Log("cgroup v2:", cgroup.Unified())
	plain := node.WithGPUs(node.Container("plain", "workload", "pause", "plain-marker"), 1)
	privileged := node.WithGPUs(node.Privileged(node.Container("privileged")), 1)
	pod := n.RunPod(t, node.Pod("reload", node.Guarded, plain, privileged))
	group, err := cgroup.Of(node.Processes("plain-marker")[0])
	require.NoError(t, err)
	require.Regexp(t, `\.slice/cri-containerd-\w+\.scope$`, group.Path, "the node must use the systemd cgroup driver")

	// The plain container can open only its own GPU. The privileged container can open all the GPUs of the pod.
	plainGPUs := fencetest.Allocated(t, pod.In["plain"])
	podGPUs := append(fencetest.Allocated(t, pod.In["privileged"]), plainGPUs...)
	checkAccess := func(t *testing.T) {
		t.Helper()
		fencetest.AssertExactly(t, pod.In["plain"], fencetest.FencedNodes(), fencetest.Nodes(plainGPUs...))
		fencetest.AssertExactly(t, pod.In["privileged"], fencetest.FencedNodes(), fencetest.Nodes(podGPUs...))
		sharedNodes := []inventory.DeviceNode{{Path: "/dev/nvidiactl", Major: inventory.Major, Minor: 255}}
		assert.Equal(t, fencetest.Paths(sharedNodes), fencetest.Opened(t, pod.In["plain"], sharedNodes))
	}

	t.Run("before any reload", checkAccess)
	reloadSystemd(t)
	t.Run("after daemon-reload", checkAccess)
	node.Must(t, node.Run, "systemctl", "daemon-reexec")
	reloadSystemd(t)
	t.Run("after daemon-reexec", checkAccess)
}

// A container that ctr starts has no pod, so its device rules are on a cgroup that systemd itself manages.
func TestFenceOfACtrContainerSurvivesASystemdReload(t *testing.T) {
	n := suite.Node(t)
	_, err := n.Images.PullImage(t.Context(), &cri.PullImageRequest{Image: &cri.ImageSpec{Image: node.Image("base")}})
	require.NoError(t, err)
	ctr := func(ctx context.Context, args ...string) (string, error) {
		return node.Run(ctx, append([]string{"ctr", "--namespace=k8s.io"}, args...)...)
	}
	optionsPath := t.TempDir() + "/options.toml"
	require.NoError(t, node.WriteFile(optionsPath, "SystemdCgroup = true"))
	node.Must(t, ctr, "run", "--detach", "--null-io", "--privileged",
		"--runtime=io.containerd.gpuguard.v2",
		"--runtime-config-path="+optionsPath,
		"--cgroup=system.slice:ctr:alone",
		"--annotation=gpuguard.io/gpus=1",
		node.Image("base"), "alone",
	)
	inContainer := func(ctx context.Context, command ...string) (string, error) {
		return ctr(ctx, append([]string{"task", "exec", "--exec-id=probe", "alone"}, command...)...)
	}

	reloadSystemd(t)
	wantPaths := fencetest.Paths(fencetest.Nodes(node.GPUs[1]))
	assert.Equal(t, wantPaths, fencetest.Opened(t, inContainer, fencetest.FencedNodes()))

	node.Must(t, ctr, "task", "delete", "--force", "alone")
	assert.NoDirExists(t, cgroup.Mountpoint+"/devices/system.slice/ctr-alone.scope")
}

func TestNestedDocker(t *testing.T) {
	env := fencetest.UnderKubelet(suite.Node(t))
	env.WhileRunning = reloadSystemd
	// Talos and Bottlerocket use this setting. With it, the kernel lets no process read back the instructions
	// of a BPF program.
	require.NoError(t, node.WriteFile("/proc/sys/net/core/bpf_jit_harden", "2"))
	fencetest.NestedDocker(t, env)
}
