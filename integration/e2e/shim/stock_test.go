package shim

import (
	"fmt"
	"os"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuguard/gpuguard/integration/incident"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/paths"
)

// onEachRuntime runs a test on the stock shim and on both ways to register gpuguard. The run on the stock shim
// proves that the test expects the behaviour of containerd's runc shim.
func onEachRuntime(t *testing.T, test func(*testing.T, *node.Node, node.Runtime)) {
	t.Helper()
	n := suite.Node(t)
	for _, runtime := range []node.Runtime{node.Stock, node.Guarded, node.GuardedByType} {
		t.Run(string(runtime), func(t *testing.T) { test(t, n, runtime) })
	}
}

func TestExecLogsAndStats(t *testing.T) {
	onEachRuntime(t, func(t *testing.T, n *node.Node, runtime node.Runtime) {
		t.Helper()
		const script = "echo out; sleep 0.2; echo err >&2; exec workload pause"
		pod := node.Pod("plain", runtime, node.Container("main", "sh", "-c", script))
		n.RunPods(t, pod)
		in := node.In(pod, "main")

		assert.Equal(t, "base\n", node.Must(t, in, "sh", "-c", "echo $IMAGE"))
		_, err := in(t.Context(), "sh", "-c", "exit 7")
		require.ErrorContains(t, err, "exit code 7")
		assert.Equal(t, "in\n", node.Must(t, node.Run, "sh", "-c", "echo in | kubectl exec -i plain -- cat"))
		require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "stdout and stderr in the container log", func() error {
			log := node.Must(t, node.Run, "kubectl", "logs", pod.Name)
			if log != "out\nerr\n" {
				return fmt.Errorf("the log is %q", log)
			}
			return nil
		}))

		stats, err := n.Runtime.ContainerStats(t.Context(), &cri.ContainerStatsRequest{ContainerId: node.ContainerID(pod)})
		require.NoError(t, err)
		assert.Positive(t, stats.GetStats().GetMemory().GetWorkingSetBytes().GetValue())
		assert.Positive(t, stats.GetStats().GetCpu().GetUsageCoreNanoSeconds().GetValue())

		// An exec that exceeds its timeout is killed, and the container keeps running.
		_, err = n.Runtime.ExecSync(t.Context(), &cri.ExecSyncRequest{
			ContainerId: node.ContainerID(pod),
			Cmd:         []string{"sleep", "1000"},
			Timeout:     1,
		})
		require.ErrorContains(t, err, "timeout")
		assert.NotContains(t, node.Must(t, in, "ps"), "sleep 1000")
	})
	suite.Node(t).RequireNoLeftovers(t)
}

func TestPlainPodSeesNoDifferenceFromStockShim(t *testing.T) {
	n := suite.Node(t)
	stock := node.Pod("a", node.Stock, node.Container("main", "sleep", "1000"))
	guarded := node.Pod("b", node.Guarded, node.Container("main", "sleep", "1000"))
	for _, pod := range []*corev1.Pod{stock, guarded} {
		pod.Spec.TerminationGracePeriodSeconds = new(int64(1))
	}
	n.RunPods(t, stock, guarded)

	const describeContainer = `env | grep -v ^HOSTNAME | sort; cut -d' ' -f2,3 /proc/mounts; ls /dev /run; ` +
		`grep -E '^(Cap|Sig[BIC]|NoNew)' /proc/1/status`
	want := node.Must(t, node.In(stock, "main"), "sh", "-c", describeContainer)
	assert.Equal(t, want, node.Must(t, node.In(guarded, "main"), "sh", "-c", describeContainer))
}

func TestExitCodesAndOOMKills(t *testing.T) {
	onEachRuntime(t, func(t *testing.T, n *node.Node, runtime node.Runtime) {
		t.Helper()
		// The sleep gives the shim time to start watching the cgroup for OOM kills.
		hog := node.Privileged(node.Container("hog", "sh", "-c", "sleep 1; exec workload hog"))
		hog.Resources.Limits = corev1.ResourceList{corev1.ResourceMemory: resource.MustParse("32Mi")}
		pod := node.Pod("ends-"+string(runtime), runtime,
			node.Container("fails", "sh", "-c", "exit 3"),
			hog,
			node.Container("succeeds", "true"))
		n.DeleteLater(t, pod)
		require.NoError(t, n.Create(t.Context(), pod))
		require.NoError(t, n.WaitEnded(t.Context(), pod))

		exits := map[string]string{}
		for _, status := range pod.Status.ContainerStatuses {
			exits[status.Name] = fmt.Sprint(status.State.Terminated.Reason, " ", status.State.Terminated.ExitCode)
		}
		assert.Equal(t, map[string]string{"fails": "Error 3", "hog": "OOMKilled 137", "succeeds": "Completed 0"}, exits)

		if runtime != node.Stock {
			report, err := incident.WaitReport(t.Context(), pod.Name, journal.KindOOM)
			require.NoError(t, err)
			assert.Equal(t, journal.CauseOOM, report.Cause)
		}
	})
}

func TestPodsSurviveContainerdRestart(t *testing.T) {
	n := suite.Node(t)
	const exitWhenFileExists = "until [ -e /tmp/go ]; do sleep 0.2; done; echo after; exit 5"
	var pods []*corev1.Pod
	for _, runtime := range []node.Runtime{node.Stock, node.Guarded, node.GuardedByType} {
		container := node.Container("main", "sh", "-c", exitWhenFileExists)
		pods = append(pods, node.Pod("survivor-"+string(runtime), runtime, container))
	}
	n.RunPods(t, pods...)
	n.Containerd.Stop(syscall.SIGKILL)
	require.NoError(t, n.Containerd.Start(t.Context()))

	for _, pod := range pods {
		_, err := n.Runtime.ExecSync(t.Context(), &cri.ExecSyncRequest{
			ContainerId: node.ContainerID(pod),
			Cmd:         []string{"sh", "-c", "(sleep 1; touch /tmp/go) >/dev/null 2>&1 &"},
		})
		require.NoError(t, err)
	}
	for _, pod := range pods {
		require.NoError(t, n.WaitEnded(t.Context(), pod))
		assert.EqualValues(t, 5, pod.Status.ContainerStatuses[0].State.Terminated.ExitCode)
		assert.Equal(t, "after\n", node.Must(t, node.Run, "kubectl", "logs", pod.Name))
	}
}

func TestRuncOptionsAndFeaturesWithGpuguardRuntimeType(t *testing.T) {
	n := suite.Node(t)
	pod := node.Pod("by-type", node.GuardedByType, node.Container("main"))
	n.RunPods(t, pod)
	assert.DirExists(t, node.ByTypeRuncRoot+"/k8s.io/"+node.ContainerID(pod))

	// containerd reads the features of a runtime handler by running its shim with -info.
	status, err := n.Runtime.Status(t.Context(), &cri.StatusRequest{})
	require.NoError(t, err)
	features := map[node.Runtime]string{}
	for _, handler := range status.GetRuntimeHandlers() {
		features[node.Runtime(handler.GetName())] = handler.GetFeatures().String()
	}
	require.NotEmpty(t, features[node.Stock])
	assert.Equal(t, features[node.Stock], features[node.Guarded])
	assert.Equal(t, features[node.Stock], features[node.GuardedByType])
}

func TestKilledShimLeavesNoContainer(t *testing.T) {
	n := suite.Node(t)
	n.RequireNoLeftovers(t)
	pod := node.Pod("orphan", node.Guarded, node.Container("main", "workload", "pause", "orphan-marker"))
	pod.Annotations["gpuguard.io/checkpoint-signal"] = "SIGUSR1"
	n.RunPods(t, pod)
	shimPIDs := node.Processes(node.ShimPath())
	require.Len(t, shimPIDs, 1, "one shim must serve the whole pod")
	require.NoError(t, syscall.Kill(shimPIDs[0], syscall.SIGKILL))

	require.NoError(t, n.WaitEnded(t.Context(), pod))
	assert.Empty(t, node.Processes("orphan-marker"))
	n.RequireNoLeftovers(t)
}

// ctrProbeCommand returns a "ctr run" command for a privileged container that prints which GPUs it can open.
func ctrProbeCommand(flags ...string) []string {
	command := []string{
		"ctr", "--namespace=k8s.io", "run", "--rm",
		"--runtime=io.containerd.gpuguard.v2", "--privileged", "--snapshotter=overlayfs",
	}
	command = append(command, flags...)
	return append(command, node.Image("base"), fmt.Sprint("ctr-", os.Getpid()), "workload", "probe", "/dev")
}

func TestCtrContainerGetsGPUsFromAnnotation(t *testing.T) {
	n := suite.Node(t)
	_, err := n.Images.PullImage(t.Context(), &cri.PullImageRequest{Image: &cri.ImageSpec{Image: node.Image("base")}})
	require.NoError(t, err)

	output := node.Must(t, node.Run, ctrProbeCommand()...)
	assert.Contains(t, output, `"OpenedAfterMknod":null`)

	output = node.Must(t, node.Run, ctrProbeCommand("--annotation=gpuguard.io/gpus="+node.GPUs[0].UUID)...)
	assert.Contains(t, output, `"Opened":[2],"OpenedAfterMknod":[2]`)

	// A number in the annotation is the index that nvidia-smi shows, not the minor number of the device.
	output = node.Must(t, node.Run, ctrProbeCommand("--annotation=gpuguard.io/gpus=1")...)
	assert.Contains(t, output, `"Opened":[3],"OpenedAfterMknod":[3]`)

	_, err = node.Run(t.Context(), ctrProbeCommand("--annotation=gpuguard.io/gpus=GPU-elsewhere")...)
	require.ErrorContains(t, err, "the driver lists no GPU-elsewhere")

	n.Agent.KillForTest(t)
	require.NoError(t, os.Remove(paths.GPUScan))
	node.HideUUID(t, node.GPUs[0])
	output = node.Must(t, node.Run, ctrProbeCommand("--annotation=gpuguard.io/gpus=all")...)
	assert.Contains(t, output, `"Opened":[0,1,2,3]`, `"all" must include a GPU whose UUID is unknown`)
	n.RequireNoLeftovers(t)
}
