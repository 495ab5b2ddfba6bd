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

// probe reports which GPUs a container has in /dev, and which GPUs it can open.
func probe(t *testing.T, in node.Exec) incident.Access {
	t.Helper()
	access, err := incident.Probe(t.Context(), in)
	require.NoError(t, err)
	return access
}

// allocatedMinors returns the minor numbers of the GPUs that kubelet allocated to a container. There must be some.
func allocatedMinors(t *testing.T, in node.Exec) []int {
	t.Helper()
	minors, err := incident.Allocated(t.Context(), in)
	require.NoError(t, err)
	require.NotEmpty(t, minors)
	return minors
}

// accessTo returns what [probe] reports for a container that has the given GPUs and cannot open any other GPU.
func accessTo(minors []int) incident.Access {
	return incident.Access{Present: minors, Opened: minors, OpenedAfterMknod: minors}
}

// assertOnlyAllocatedGPUs checks that a container has the GPUs that kubelet allocated to it, and no other GPU.
func assertOnlyAllocatedGPUs(t *testing.T, in node.Exec) {
	t.Helper()
	assert.Equal(t, accessTo(allocatedMinors(t, in)), probe(t, in))
}

func waitForPodRunning(t *testing.T, n *node.Node, pod *corev1.Pod) {
	t.Helper()
	require.NoError(t, n.WaitPod(t.Context(), pod, "run", func() bool {
		return pod.Status.Phase == corev1.PodRunning
	}))
}

func TestEachContainerGetsItsAllocatedGPUs(t *testing.T) {
	n := suite.Node(t)
	t.Run("with a pod cgroup", func(t *testing.T) {
		testGPUsPerContainer(t, n)
	})
	t.Run("without a pod cgroup", func(t *testing.T) {
		n.ReconfigureKubelet(t, "cgroupsPerQOS: false", "enforceNodeAllocatable: [none]")
		testGPUsPerContainer(t, n)
	})
}

func testGPUsPerContainer(t *testing.T, n *node.Node) {
	t.Helper()
	pod := node.Pod("shares", node.Guarded,
		node.WithGPUs(node.Container("a"), 1),
		node.WithGPUs(node.Container("b"), 2),
		node.Container("none"),
		node.Privileged(node.Container("privileged")))
	neighbour := node.Pod("neighbour", node.Guarded, node.WithGPUs(node.Privileged(node.Container("main")), 1))
	n.RunPods(t, pod, neighbour)

	minorsA := allocatedMinors(t, node.In(pod, "a"))
	minorsB := allocatedMinors(t, node.In(pod, "b"))
	podMinors := slices.Concat(minorsA, minorsB)
	slices.Sort(podMinors)
	assert.Equal(t, accessTo(minorsA), probe(t, node.In(pod, "a")))
	assert.Equal(t, accessTo(minorsB), probe(t, node.In(pod, "b")))
	assert.Equal(t, accessTo(nil), probe(t, node.In(pod, "none")))
	assert.Equal(t, accessTo(podMinors), probe(t, node.In(pod, "privileged")))
	assertOnlyAllocatedGPUs(t, node.In(neighbour, "main"))
}

func TestEnvironmentAndProcfsListOnlyGrantedGPUs(t *testing.T) {
	n := suite.Node(t)
	container := node.WithGPUs(node.Container("main"), 2)
	container.Image = n.GlibcImage(t)
	container.Env = []corev1.EnvVar{{Name: "NVIDIA_VISIBLE_DEVICES", Value: "all"}}
	pod := node.Pod("view", node.Guarded, container)
	n.RunPods(t, pod)
	in := node.In(pod, "main")

	var uuids, busIDs []string
	for _, gpu := range node.GPUs {
		if slices.Contains(allocatedMinors(t, in), int(gpu.Minor)) {
			uuids = append(uuids, gpu.UUID)
			busIDs = append(busIDs, gpu.BusID)
		}
	}

	variable := "NVIDIA_VISIBLE_DEVICES=" + strings.Join(uuids, ",")
	assert.Contains(t, strings.Split(node.Must(t, in, "cat", "/proc/1/environ"), "\x00"), variable)
	assert.Contains(t, strings.Fields(node.Must(t, in, "env")), variable, "an exec must get the same value")
	assert.Equal(t, busIDs, strings.Fields(node.Must(t, in, "ls", inventory.ProcDir)))
	assert.Contains(t, node.Must(t, in, "cat", inventory.ProcDir+"/"+busIDs[1]+"/information"), uuids[1])
	assert.Contains(t, node.Must(t, in, "cat", "/proc/driver/nvidia/params"), "ModifyDeviceFiles: 0\nDeviceFileMode: 438\n")
	assert.Equal(t, fencetest.SMIListing(uuids...), node.Must(t, in, "nvidia-smi", "-L"))
	node.Must(t, in, "test", "-c", "/dev/nvidiactl")

	hostGPUs, err := inventory.ReadGPUs(inventory.ProcDir)
	require.NoError(t, err)
	assert.Equal(t, node.GPUs, hostGPUs, "the host must still list all GPUs")
}

func TestPodCannotGrantItselfGPUs(t *testing.T) {
	n := suite.Node(t)
	container := node.Privileged(node.Container("main"))
	container.Env = []corev1.EnvVar{{Name: "NVIDIA_VISIBLE_DEVICES", Value: node.GPUs[0].UUID}}
	pod := node.Pod("greedy", node.Guarded, container)
	node.Mount(pod, "/host-dev", corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: "/dev"}})
	n.RunPods(t, pod)
	in := node.In(pod, "main")

	assert.Equal(t, accessTo(nil), probe(t, in))
	hostDevAccess := node.Must(t, in, "workload", "probe", "/host-dev")
	assert.JSONEq(t, `{"Present": [0, 1, 2, 3], "Opened": null, "OpenedAfterMknod": null}`, hostDevAccess)
	assert.Equal(t, "void\n", node.Must(t, in, "sh", "-c", "echo $NVIDIA_VISIBLE_DEVICES"))

	// The pod can still open devices that are not GPUs.
	node.Must(t, in, "sh", "-c", "head -c 1 /dev/loop* && : < /dev/kmsg")
}

func TestInitContainerGetsItsGPU(t *testing.T) {
	n := suite.Node(t)
	pod := node.Pod("init", node.Guarded, node.Container("main"))
	pod.Spec.InitContainers = []corev1.Container{node.WithGPUs(node.Container("setup", "workload", "probe", "/dev"), 1)}
	n.RunPods(t, pod)

	assert.Regexp(t, `"Opened":\[\d\],`, node.Must(t, node.Run, "kubectl", "logs", pod.Name, "-c", "setup"))
	assert.Equal(t, accessTo(nil), probe(t, node.In(pod, "main")))
}

func TestFenceWorksWithoutAgent(t *testing.T) {
	n := suite.Node(t)
	n.Agent.KillForTest(t)
	pod := node.Pod("no-agent", node.Guarded, node.WithGPUs(node.Privileged(node.Container("main")), 1))
	n.RunPods(t, pod)
	assertOnlyAllocatedGPUs(t, node.In(pod, "main"))
}

func TestConfigCanDisableFence(t *testing.T) {
	n := suite.Node(t)
	namespace := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: "monitoring"}}
	_, err := n.API.Namespaces().Create(t.Context(), namespace, metav1.CreateOptions{})
	require.NoError(t, err)

	tests := []struct {
		name       string
		namespace  string
		setting    string
		wantMinors []int
	}{
		{name: "exempt", namespace: "monitoring", setting: `exempt_namespaces = ["monitoring"]`, wantMinors: allMinors},
		{name: "not-exempt", namespace: "default", setting: `exempt_namespaces = ["monitoring"]`, wantMinors: nil},
		{name: "audit", namespace: "default", setting: `mode = "audit"`, wantMinors: allMinors},
		{name: "off", namespace: "default", setting: `mode = "off"`, wantMinors: allMinors},
	}
	for _, tc := range tests {
		t.Run(tc.name, func(t *testing.T) {
			node.Configure(t, "[fence]\n"+tc.setting)
			pod := node.Pod(tc.name, node.Guarded, node.Privileged(node.Container("main")))
			pod.Namespace = tc.namespace
			n.RunPods(t, pod)
			assert.Equal(t, accessTo(tc.wantMinors), probe(t, node.In(pod, "main")))
		})
	}
	assert.Contains(t, n.Containerd.Log(), "audit: the fence would deny this privileged container 4 of the node's 4 GPUs")
}

// Kubelet retries a sandbox that failed, so the pod starts as soon as the driver lists its GPUs again.
func TestSandboxFailsUntilGrantCanBeDetermined(t *testing.T) {
	n := suite.Node(t)
	require.NoError(t, os.Rename(inventory.ProcDir, inventory.ProcDir+".away"))
	restoreProcDir := func() error { return os.Rename(inventory.ProcDir+".away", inventory.ProcDir) }
	t.Cleanup(func() { _ = restoreProcDir() })

	pod := node.Pod("no-driver", node.Guarded, node.WithGPUs(node.Container("main"), 1))
	description := n.RequirePodRefused(t, pod, "gpuguard:")
	const wantError = `gpuguard: cannot tell which GPUs belong to default/no-driver: ` +
		`nvidia.com/gpu of container main: the driver lists no GPU-\S+ among the 0 GPUs`
	assert.Regexp(t, wantError, description)
	n.RequireNoLeftovers(t)

	require.NoError(t, restoreProcDir())
	waitForPodRunning(t, n, pod)
	assertOnlyAllocatedGPUs(t, node.In(pod, "main"))
}

func TestShimQueriesAgentWhenKubeletCheckpointIsUnreadable(t *testing.T) {
	n := suite.Node(t)
	n.Agent.KillForTest(t)

	// Kubelet rewrites its device checkpoint when it admits a pod, so the test can only corrupt the checkpoint after
	// that. A broken CDI spec keeps the pod from starting in the meantime.
	require.NoError(t, os.Remove(paths.GPUScan))
	removeBrokenSpec := func() { require.NoError(t, os.RemoveAll(node.CDISpec)) }
	t.Cleanup(removeBrokenSpec)
	require.NoError(t, node.WriteFile(node.CDISpec, `{"cdiVersion": "0.5.0", "kind": `))
	pod := node.Pod("fallback", node.Guarded, node.WithGPUs(node.Privileged(node.Container("main")), 2))
	n.RequirePodRefused(t, pod, "gpuguard: CDI spec "+node.CDISpec)

	validCheckpoint, err := os.ReadFile(node.DeviceCheckpoint)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, node.WriteFile(node.DeviceCheckpoint, string(validCheckpoint))) })
	require.NoError(t, node.WriteFile(node.DeviceCheckpoint, `{"Data": {"Pods": []}}`))
	removeBrokenSpec()
	message, err := n.WaitEvent(t.Context(), pod, "cannot tell which GPUs")
	require.NoError(t, err)
	assert.Contains(t, message, "it has no Data.PodDeviceEntries; and the gpuguard agent could not ask kubelet")

	require.NoError(t, n.Agent.Start(t.Context()))
	waitForPodRunning(t, n, pod)
	assertOnlyAllocatedGPUs(t, node.In(pod, "main"))
}
