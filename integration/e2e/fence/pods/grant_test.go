package pods

import (
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuguard/gpuguard/integration/fencetest"
	"github.com/gpuguard/gpuguard/integration/incident"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

func probe(t *testing.T, in node.Exec) incident.Access {
	t.Helper()
	access, err := incident.Probe(t.Context(), in)
	require.NoError(t, err)
	return access
}

func allocated(t *testing.T, in node.Exec) []int {
	t.Helper()
	minors, err := incident.Allocated(t.Context(), in)
	require.NoError(t, err)
	require.NotEmpty(t, minors)
	return minors
}

func exactly(minors []int) incident.Access {
	return incident.Access{Present: minors, Opened: minors, OpenedAfterMknod: minors}
}

func TestEachContainerGetsItsShare(t *testing.T) {
	n := suite.Node(t)
	t.Run("on the pod's cgroup", func(t *testing.T) { testShares(t, n) })
	t.Run("with no cgroup for the pod", func(t *testing.T) {
		n.ReconfigureKubelet(t, "cgroupsPerQOS: false", "enforceNodeAllocatable: [none]")
		testShares(t, n)
	})
}

func testShares(t *testing.T, n *node.Node) {
	t.Helper()
	pod := node.Pod("shares", node.Guarded,
		node.WithGPUs(node.Container("a"), 1), node.WithGPUs(node.Container("b"), 2),
		node.Container("none"), node.Privileged(node.Container("privileged")))
	neighbour := node.Pod("neighbour", node.Guarded, node.WithGPUs(node.Privileged(node.Container("main")), 1))
	n.RunPods(t, pod, neighbour)

	a, b := allocated(t, node.In(pod, "a")), allocated(t, node.In(pod, "b"))
	assert.Equal(t, exactly(a), probe(t, node.In(pod, "a")))
	assert.Equal(t, exactly(b), probe(t, node.In(pod, "b")))
	assert.Equal(t, exactly(nil), probe(t, node.In(pod, "none")))
	assert.Equal(t, exactly(slices.Sorted(slices.Values(slices.Concat(a, b)))), probe(t, node.In(pod, "privileged")))
	assert.Equal(t, exactly(allocated(t, node.In(neighbour, "main"))), probe(t, node.In(neighbour, "main")))
}

func TestTheViewAgreesWithTheGrant(t *testing.T) {
	n := suite.Node(t)
	container := node.WithGPUs(node.Container("main"), 2)
	container.Image = n.GlibcImage(t)
	container.Env = []corev1.EnvVar{{Name: "NVIDIA_VISIBLE_DEVICES", Value: "all"}}
	pod := node.Pod("view", node.Guarded, container)
	n.RunPods(t, pod)
	in := node.In(pod, "main")

	var uuids, busIDs []string
	for _, gpu := range node.GPUs {
		if slices.Contains(allocated(t, in), int(gpu.Minor)) {
			uuids, busIDs = append(uuids, gpu.UUID), append(busIDs, gpu.BusID)
		}
	}
	variable := "NVIDIA_VISIBLE_DEVICES=" + strings.Join(uuids, ",")
	assert.Contains(t, strings.Split(node.Must(t, in, "cat", "/proc/1/environ"), "\x00"), variable)
	assert.Contains(t, strings.Fields(node.Must(t, in, "env")), variable, "in an exec")
	assert.Equal(t, busIDs, strings.Fields(node.Must(t, in, "ls", inventory.ProcDir)))
	assert.Contains(t, node.Must(t, in, "cat", inventory.ProcDir+"/"+busIDs[1]+"/information"), uuids[1])
	assert.Contains(t, node.Must(t, in, "cat", "/proc/driver/nvidia/params"), "ModifyDeviceFiles: 0\nDeviceFileMode: 438\n")
	assert.Equal(t, fencetest.Listing(uuids...), node.Must(t, in, "nvidia-smi", "-L"))
	node.Must(t, in, "test", "-c", "/dev/nvidiactl")

	host, err := inventory.ReadGPUs(inventory.ProcDir)
	require.NoError(t, err)
	assert.Equal(t, node.GPUs, host, "the host's own view")
}

func TestAPodCannotGrantItselfGPUs(t *testing.T) {
	n := suite.Node(t)
	container := node.Privileged(node.Container("main"))
	container.Env = []corev1.EnvVar{{Name: "NVIDIA_VISIBLE_DEVICES", Value: node.GPUs[0].UUID}}
	pod := node.Pod("greedy", node.Guarded, container)
	node.Mount(pod, "/host-dev", corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: "/dev"}})
	n.RunPods(t, pod)
	in := node.In(pod, "main")

	assert.Equal(t, exactly(nil), probe(t, in))
	assert.JSONEq(t, `{"Present": [0, 1, 2, 3], "Opened": null, "OpenedAfterMknod": null}`, node.Must(t, in, "workload", "probe", "/host-dev"))
	assert.Equal(t, "void\n", node.Must(t, in, "sh", "-c", "echo $NVIDIA_VISIBLE_DEVICES"))
	// The pod's other devices are as they were.
	node.Must(t, in, "sh", "-c", "head -c 1 /dev/loop* && : < /dev/kmsg")
}

func TestAnInitContainerGetsItsGPU(t *testing.T) {
	n := suite.Node(t)
	pod := node.Pod("init", node.Guarded, node.Container("main"))
	pod.Spec.InitContainers = []corev1.Container{node.WithGPUs(node.Container("setup", "workload", "probe", "/dev"), 1)}
	n.RunPods(t, pod)

	assert.Regexp(t, `"Opened":\[\d\],`, node.Must(t, node.Run, "kubectl", "logs", pod.Name, "-c", "setup"))
	assert.Equal(t, exactly(nil), probe(t, node.In(pod, "main")))
}

func TestTheFenceNeedsNoAgent(t *testing.T) {
	n := suite.Node(t)
	n.Agent.KillFor(t)
	pod := node.Pod("no-agent", node.Guarded, node.WithGPUs(node.Privileged(node.Container("main")), 1))
	n.RunPods(t, pod)
	assert.Equal(t, exactly(allocated(t, node.In(pod, "main"))), probe(t, node.In(pod, "main")))
}

func TestTheOperatorCanLiftTheFence(t *testing.T) {
	n := suite.Node(t)
	_, err := n.API.Namespaces().Create(t.Context(), &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: "monitoring"}}, metav1.CreateOptions{})
	require.NoError(t, err)
	for _, c := range []struct {
		name, namespace, settings string
		opens                     []int
	}{
		{"exempt", "monitoring", `exempt_namespaces = ["monitoring"]`, allGPUs},
		{"not-exempt", "default", `exempt_namespaces = ["monitoring"]`, nil},
		{"audit", "default", `mode = "audit"`, allGPUs},
		{"off", "default", `mode = "off"`, allGPUs},
	} {
		t.Run(c.name, func(t *testing.T) {
			node.Configure(t, "[fence]\n"+c.settings)
			pod := node.Pod(c.name, node.Guarded, node.Privileged(node.Container("main")))
			pod.Namespace = c.namespace
			n.RunPods(t, pod)
			assert.Equal(t, exactly(c.opens), probe(t, node.In(pod, "main")))
		})
	}
	assert.Contains(t, n.Containerd.Log(), "audit: the fence would deny this privileged container 4 of the node's 4 GPUs")
}

// A sandbox's failure is retried, so the pod starts once the fault is mended.
func TestAGrantThatCannotBeEstablished(t *testing.T) {
	n := suite.Node(t)
	require.NoError(t, os.Rename(inventory.ProcDir, inventory.ProcDir+".away"))
	mend := func() error { return os.Rename(inventory.ProcDir+".away", inventory.ProcDir) }
	t.Cleanup(func() { _ = mend() })

	pod := node.Pod("no-driver", node.Guarded, node.WithGPUs(node.Container("main"), 1))
	description := n.RefusePod(t, pod, "gpuguard:")
	assert.Regexp(t, `gpuguard: cannot tell which GPUs belong to default/no-driver: nvidia.com/gpu of container main: the driver lists no GPU-\S+ among the 0 GPUs`, description)
	n.RequireNoLeftovers(t)

	require.NoError(t, mend())
	require.NoError(t, n.WaitPod(t.Context(), pod, "run", func() bool { return pod.Status.Phase == corev1.PodRunning }))
	assert.Equal(t, exactly(allocated(t, node.In(pod, "main"))), probe(t, node.In(pod, "main")))
}

func TestAnUnreadableCheckpointFallsBackOnTheAgent(t *testing.T) {
	n := suite.Node(t)
	n.Agent.KillFor(t)
	// Kubelet rewrites the file as it admits a pod, so the pod is first held up by something else.
	require.NoError(t, os.Remove(paths.GPUScan))
	mend := func() { require.NoError(t, os.RemoveAll(node.CDISpec)) }
	t.Cleanup(mend)
	require.NoError(t, node.WriteFile(node.CDISpec, `{"cdiVersion": "0.5.0", "kind": `))
	pod := node.Pod("fallback", node.Guarded, node.WithGPUs(node.Privileged(node.Container("main")), 2))
	n.RefusePod(t, pod, "gpuguard: CDI spec "+node.CDISpec)

	good, err := os.ReadFile(node.DeviceCheckpoint)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, node.WriteFile(node.DeviceCheckpoint, string(good))) })
	require.NoError(t, node.WriteFile(node.DeviceCheckpoint, `{"Data": {"Pods": []}}`))
	mend()
	message, err := n.WaitEvent(t.Context(), pod, "cannot tell which GPUs")
	require.NoError(t, err)
	assert.Contains(t, message, "it has no Data.PodDeviceEntries; and the gpuguard agent could not ask kubelet")

	require.NoError(t, n.Agent.Start(t.Context()))
	require.NoError(t, n.WaitPod(t.Context(), pod, "run", func() bool { return pod.Status.Phase == corev1.PodRunning }))
	assert.Equal(t, exactly(allocated(t, node.In(pod, "main"))), probe(t, node.In(pod, "main")))
}
