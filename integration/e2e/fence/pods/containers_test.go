package pods

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuguard/gpuguard/integration/fencetest"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

func TestKernelEnforcesGrant(t *testing.T) {
	suite.Node(t)
	fencetest.CheckRandomDeviceFilters(t)
}

func TestSidecarsAndDebugContainers(t *testing.T) {
	n := suite.Node(t)
	pod := node.Pod("debugged", node.Guarded, node.WithGPUs(node.Container("main"), 1))
	sidecar := node.WithGPUs(node.Container("sidecar"), 1)
	sidecar.RestartPolicy = new(corev1.ContainerRestartPolicyAlways)
	pod.Spec.InitContainers = []corev1.Container{sidecar}
	n.RunPods(t, pod)

	for _, profile := range []string{"general", "sysadmin"} {
		node.Must(t, node.Run, "kubectl", "debug", pod.Name,
			"--image="+node.Image("base"), "--target=main", "--profile="+profile, "--container="+profile)
	}
	require.NoError(t, n.WaitPod(t.Context(), pod, "run its debug containers", func() bool {
		statuses := pod.Status.EphemeralContainerStatuses
		return len(statuses) == 2 && statuses[0].State.Running != nil && statuses[1].State.Running != nil
	}))

	mainGPUs := fencetest.Allocated(t, node.In(pod, "main"))
	sidecarGPUs := fencetest.Allocated(t, node.In(pod, "sidecar"))
	require.NotEqual(t, mainGPUs, sidecarGPUs)
	wantByContainer := map[string][]inventory.GPU{
		"main":     mainGPUs,
		"sidecar":  sidecarGPUs,
		"general":  nil,
		"sysadmin": slices.Concat(mainGPUs, sidecarGPUs),
	}
	for name, want := range wantByContainer {
		t.Run(name, func(t *testing.T) {
			fencetest.AssertExactly(t, node.In(pod, name), fencetest.FencedNodes(), fencetest.Nodes(want...))
		})
	}
}

func TestPodDoesNotInheritGPUsFromPodWithSameName(t *testing.T) {
	n := suite.Node(t)
	first := node.Pod("namesake", node.Guarded, node.WithGPUs(node.Privileged(node.Container("main")), 3))
	require.NoError(t, n.Start(t.Context(), first))

	// After a forced deletion, the second pod starts while the node still has state of the first pod.
	force := metav1.DeleteOptions{GracePeriodSeconds: new(int64(0))}
	require.NoError(t, n.API.Pods(first.Namespace).Delete(t.Context(), first.Name, force))
	second := node.Pod("namesake", node.Guarded, node.Privileged(node.Container("main")))
	n.RunPods(t, second)
	fencetest.AssertExactly(t, node.In(second, "main"), fencetest.FencedNodes(), nil)
	require.NoError(t, n.Delete(t.Context(), second, first))

	third := node.Pod("namesake", node.Guarded, node.WithGPUs(node.Privileged(node.Container("main")), 1))
	n.RunPods(t, third)
	in := node.In(third, "main")
	fencetest.AssertExactly(t, in, fencetest.FencedNodes(), fencetest.Nodes(fencetest.Allocated(t, in)...))
}

func TestPrivilegedPodKeepsOtherDevices(t *testing.T) {
	n := suite.Node(t)
	in := n.RunPod(t, node.Pod("others", node.Guarded, node.Privileged(node.Container("main")))).In["main"]
	otherDevices := []inventory.DeviceNode{
		node.OtherVendorsCard,
		{Path: "/dev/nvidiactl", Major: inventory.Major, Minor: 255},
		{Path: "/dev/kmsg", Major: 1, Minor: 11},
	}
	fencetest.AssertExactly(t, in, append(fencetest.FencedNodes(), otherDevices...), otherDevices)
}

func TestAuditModeReportsWhatFenceWouldDeny(t *testing.T) {
	n := suite.Node(t)
	node.Configure(t, "[fence]\nmode = \"audit\"")
	pod := node.Pod("audited", node.Guarded,
		node.WithGPUs(node.Container("modest"), 3),
		node.Privileged(node.Container("greedy")))
	n.RunPods(t, pod)
	assert.Equal(t, fencetest.Paths(fencetest.FencedNodes()), fencetest.Opened(t, node.In(pod, "greedy"), fencetest.FencedNodes()))

	message, err := n.WaitEvent(t.Context(), pod,
		"Container greedy: audit: the fence would deny this privileged container 1 of the node's 4 GPUs; take away ")
	require.NoError(t, err)
	allocated := fencetest.Allocated(t, node.In(pod, "modest"))
	otherGPUs := slices.DeleteFunc(slices.Clone(node.GPUs), func(gpu inventory.GPU) bool {
		return slices.Contains(allocated, gpu)
	})
	denied := append(fencetest.Nodes(otherGPUs...), node.MIGConfig, node.MIGMonitor, node.Channel(0), node.Channel(1))
	assert.True(t, strings.HasSuffix(message, "take away "+strings.Join(fencetest.Paths(denied), ", ")), message)

	why := node.Must(t, node.Run, "gpuguard", "why", pod.Name)
	assert.Contains(t, why, otherGPUs[0].DevicePath())
	assert.NotContains(t, why, "modest")
}

func TestFenceIsUpdatedWhenDriverLoadsLate(t *testing.T) {
	n := suite.Node(t)
	fencetest.CheckLateDriverLoad(t, n, func() node.Exec {
		return n.RunPod(t, node.Pod("early", node.Guarded, node.Privileged(node.Container("main")))).In["main"]
	})
}
