package driver

import (
	"os"
	"os/exec"
	"slices"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/gpuguard/gpuguard/cmd/gpuguard/agent"
	"github.com/gpuguard/gpuguard/integration/fencetest"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

func gpuPod(t *testing.T, n *node.Node, name, resource string, count int) *corev1.Pod {
	t.Helper()
	container := node.WithDevices(node.Container("main"), resource, count)
	container.Image = n.GlibcImage(t)
	return node.Pod(name, node.Guarded, container)
}

func driverVersion(t *testing.T, n *node.Node, name string) string {
	t.Helper()
	pod := n.RunPod(t, gpuPod(t, n, name, node.GPUResource, 1))
	defer pod.Delete()
	return node.Must(t, pod.In["main"], "nvidia-smi", "--version")
}

func waitVersion(t *testing.T, root, version string) {
	t.Helper()
	require.NoError(t, node.WaitScan(t.Context(), func(r inventory.ScanReport) bool { return r.DriverRoot == root && r.DriverVersion == version }))
}

func upgrade(t *testing.T, root string) {
	t.Helper()
	node.RestoreDriverLater(t)
	require.NoError(t, node.InstallDriver(t.Context(), root, node.NewerDriverVersion))
	require.NoError(t, node.LoadDriver(node.NewerDriverVersion))
}

func TestADriverUpgradeOutdatesTheHostsSpec(t *testing.T) {
	n := suite.Node(t)
	node.GenerateCDISpec(t, node.CDISpec)
	before := n.RunPod(t, gpuPod(t, n, "before", node.GPUResource, 1)).In["main"]
	assert.Contains(t, node.Must(t, before, "nvidia-smi", "--version"), node.DriverVersion)
	assert.NotContains(t, node.Must(t, before, "ls", "/etc/ld.so.conf.d"), "gpuguard", "the host's spec, with the toolkit's hooks, comes first")

	upgrade(t, node.DriverRoot)
	assert.Contains(t, driverVersion(t, n, "after"), node.NewerDriverVersion)
	assert.Contains(t, n.Containerd.Log(), "CDI spec "+node.CDISpec+" is out of date")
}

func TestTheAgentFollowsTheDriverToAnotherRoot(t *testing.T) {
	n := suite.Node(t)
	const other = "/run/other-driver"
	node.Configure(t, `fence.driver_roots = ["`+node.DriverRoot+`", "`+other+`"]`)
	// The old files stay, and no longer fit the kernel's module.
	upgrade(t, other)
	waitVersion(t, other, node.NewerDriverVersion)
	assert.Contains(t, driverVersion(t, n, "moved"), node.NewerDriverVersion)
}

func TestAnOutdatedScanHoldsThePodUntilTheAgentIsBack(t *testing.T) {
	n := suite.Node(t)
	waitVersion(t, node.DriverRoot, node.DriverVersion)
	n.Agent.KillFor(t)
	upgrade(t, node.DriverRoot)
	pod := gpuPod(t, n, "outdated", node.GPUResource, 1)
	assert.Contains(t, n.RefusePod(t, pod, "the agent's CDI spec is out of date"), "see that the gpuguard agent runs")

	require.NoError(t, n.Agent.Start(t.Context()))
	require.NoError(t, n.WaitPod(t.Context(), pod, "run", func() bool { return pod.Status.Phase == corev1.PodRunning }))
	assert.Contains(t, node.Must(t, node.In(pod, "main"), "nvidia-smi", "--version"), node.NewerDriverVersion)
}

func TestAPodWaitsForADriverThatDoesNotStart(t *testing.T) {
	n := suite.Node(t)
	waitVersion(t, node.DriverRoot, node.DriverVersion)
	node.RestoreDriverLater(t)
	require.NoError(t, node.LoadDriver(node.NewerDriverVersion))
	require.NoError(t, os.Remove(paths.GPUScan))
	pod := gpuPod(t, n, "waiting", node.GPUResource, 1)
	assert.Contains(t, n.RefusePod(t, pod, "the driver's files are not known yet"), "NVML is unavailable")

	upgrade(t, node.DriverRoot)
	require.NoError(t, n.WaitPod(t.Context(), pod, "run", func() bool { return pod.Status.Phase == corev1.PodRunning }))
	assert.Contains(t, node.Must(t, node.In(pod, "main"), "nvidia-smi", "--version"), node.NewerDriverVersion)
}

func TestAUUIDThatProcfsLacksComesFromNVML(t *testing.T) {
	n := suite.Node(t)
	node.ForgetUUID(t, node.GPUs[2])
	require.NoError(t, os.Remove(paths.GPUScan))
	in := n.RunPod(t, gpuPod(t, n, "unnamed", node.GPUResource, len(node.GPUs))).In["main"]
	assert.Equal(t, fencetest.Listing(fencetest.UUIDs(node.GPUs...)...), node.Must(t, in, "nvidia-smi", "-L"))
}

func TestTheAgentFollowsAChangeOfSlices(t *testing.T) {
	n := suite.Node(t)
	for name, instances := range map[string][]uint32{"two": {1, 2}, "three": {2, 3, 4}} {
		t.Run(name, func(t *testing.T) {
			made := node.MIGDevice(t, node.GPUs[1], instances...)
			own := made[len(made)-1]
			require.NoError(t, node.WaitScan(t.Context(), func(r inventory.ScanReport) bool {
				return len(r.GPUs) == len(node.GPUs)+len(made) && slices.ContainsFunc(r.GPUs, func(i inventory.ScannedGPU) bool { return i.UUID == own.UUID })
			}))
			// What it has published serves without it.
			n.Agent.KillFor(t)
			n.RunPlugin(t, node.Plugin{Resource: "nvidia.com/mig-" + name, IDs: []string{own.UUID}})
			in := n.RunPod(t, gpuPod(t, n, name, "nvidia.com/mig-"+name, 1)).In["main"]
			fencetest.AssertExactly(t, in, fencetest.Guarded(made...), own.Nodes())
		})
	}
}

func TestAHungNVMLBlocksNothingElse(t *testing.T) {
	n := suite.Node(t)
	waitVersion(t, node.DriverRoot, node.DriverVersion)
	require.NoError(t, node.WriteFile(node.NVMLHangs, ""))
	t.Cleanup(func() { require.NoError(t, os.RemoveAll(node.NVMLHangs)) })
	n.Agent.Stop(syscall.SIGTERM)
	require.NoError(t, n.Agent.Start(t.Context()))
	var hung []int
	require.Eventually(t, func() bool { hung = node.Processes(agent.ScanCommand); return len(hung) == 1 }, node.Timeout(), node.Timeout()/1000)

	assert.Contains(t, driverVersion(t, n, "meanwhile"), node.DriverVersion)
	// The agent still sends Events.
	node.Configure(t, `fence.mode = "audit"`)
	pod := node.Pod("reported", node.Guarded, node.Privileged(node.Container("main")))
	n.RunPods(t, pod)
	_, err := n.WaitEvent(t.Context(), pod, "audit: ")
	require.NoError(t, err)
	assert.LessOrEqual(t, len(node.Processes(agent.ScanCommand)), 1)

	n.Agent.Stop(syscall.SIGTERM)
	require.Eventually(t, func() bool { return !slices.Contains(node.Processes(agent.ScanCommand), hung[0]) }, node.Timeout(), node.Timeout()/1000, "a scan outlives its agent")
	require.NoError(t, n.Agent.Start(t.Context()))
}

// The binary of "make test-gpu" seldom meets a real driver, so it is kept working here.
func TestTheHardwareTestsOnTheStandIn(t *testing.T) {
	suite.Node(t)
	node.MIGDevice(t, node.GPUs[3], 1, 2)
	command := exec.CommandContext(t.Context(), "gpuguard-gpu.test", "-test.v")
	command.Env = append(os.Environ(), "PATH="+node.DriverRoot+"/usr/bin", "LD_LIBRARY_PATH="+node.DriverRoot+"/usr/lib64")
	output, err := command.CombinedOutput()
	require.NoError(t, err, "%s", output)
	assert.Contains(t, string(output), "--- PASS: TestAGrantedProcessGetsItsOwn")
}
