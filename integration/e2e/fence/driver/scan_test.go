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

// gpuPod returns a pod whose container "main" has count devices of a resource, and can run nvidia-smi.
func gpuPod(t *testing.T, n *node.Node, name, resource string, count int) *corev1.Pod {
	t.Helper()
	container := node.WithDevices(node.Container("main"), resource, count)
	container.Image = n.GlibcImage(t)
	return node.Pod(name, node.Guarded, container)
}

// driverVersionInNewPod returns the output of "nvidia-smi --version" in a new pod, and then deletes the pod.
func driverVersionInNewPod(t *testing.T, n *node.Node, podName string) string {
	t.Helper()
	pod := n.RunPod(t, gpuPod(t, n, podName, node.GPUResource, 1))
	defer pod.Delete()
	return node.Must(t, pod.In["main"], "nvidia-smi", "--version")
}

// waitForDriverScan waits until the agent has published a scan of the given driver root and version.
func waitForDriverScan(t *testing.T, root, version string) {
	t.Helper()
	require.NoError(t, node.WaitScan(t.Context(), func(report inventory.ScanReport) bool {
		return report.DriverRoot == root && report.DriverVersion == version
	}))
}

func waitForPodRunning(t *testing.T, n *node.Node, pod *corev1.Pod) {
	t.Helper()
	require.NoError(t, n.WaitPod(t.Context(), pod, "run", func() bool {
		return pod.Status.Phase == corev1.PodRunning
	}))
}

// upgradeDriver installs the newer driver under root and loads it. The old driver is restored when the test ends.
func upgradeDriver(t *testing.T, root string) {
	t.Helper()
	node.RestoreDriverLater(t)
	require.NoError(t, node.InstallDriver(t.Context(), root, node.NewerDriverVersion))
	require.NoError(t, node.LoadDriver(node.NewerDriverVersion))
}

func TestDriverUpgradeMakesHostCDISpecOutOfDate(t *testing.T) {
	n := suite.Node(t)
	node.GenerateCDISpec(t, node.CDISpec)
	before := n.RunPod(t, gpuPod(t, n, "before", node.GPUResource, 1)).In["main"]
	assert.Contains(t, node.Must(t, before, "nvidia-smi", "--version"), node.DriverVersion)
	assert.NotContains(t, node.Must(t, before, "ls", "/etc/ld.so.conf.d"), "gpuguard",
		"the host's CDI spec, which uses the toolkit's hooks, must be preferred to the agent's spec")

	upgradeDriver(t, node.DriverRoot)
	assert.Contains(t, driverVersionInNewPod(t, n, "after"), node.NewerDriverVersion)
	assert.Contains(t, n.Containerd.Log(), "CDI spec "+node.CDISpec+" is out of date")
}

func TestAgentFindsDriverInAnotherRoot(t *testing.T) {
	n := suite.Node(t)
	const otherRoot = "/run/other-driver"
	node.Configure(t, `fence.driver_roots = ["`+node.DriverRoot+`", "`+otherRoot+`"]`)

	// The old files stay in the first root, but their version does not match the new kernel module.
	upgradeDriver(t, otherRoot)
	waitForDriverScan(t, otherRoot, node.NewerDriverVersion)
	assert.Contains(t, driverVersionInNewPod(t, n, "moved"), node.NewerDriverVersion)
}

func TestOutdatedScanBlocksPodUntilAgentRestarts(t *testing.T) {
	n := suite.Node(t)
	waitForDriverScan(t, node.DriverRoot, node.DriverVersion)
	n.Agent.KillForTest(t)
	upgradeDriver(t, node.DriverRoot)
	pod := gpuPod(t, n, "outdated", node.GPUResource, 1)
	assert.Contains(t, n.RequirePodRefused(t, pod, "the agent's CDI spec is out of date"), "check that the gpuguard agent is running")

	require.NoError(t, n.Agent.Start(t.Context()))
	waitForPodRunning(t, n, pod)
	assert.Contains(t, node.Must(t, node.In(pod, "main"), "nvidia-smi", "--version"), node.NewerDriverVersion)
}

func TestPodWaitsUntilNVMLIsAvailable(t *testing.T) {
	n := suite.Node(t)
	waitForDriverScan(t, node.DriverRoot, node.DriverVersion)
	node.RestoreDriverLater(t)
	require.NoError(t, node.LoadDriver(node.NewerDriverVersion))
	require.NoError(t, os.Remove(paths.GPUScan))
	pod := gpuPod(t, n, "waiting", node.GPUResource, 1)
	assert.Contains(t, n.RequirePodRefused(t, pod, "the driver's files are not known yet"), "NVML is unavailable")

	upgradeDriver(t, node.DriverRoot)
	waitForPodRunning(t, n, pod)
	assert.Contains(t, node.Must(t, node.In(pod, "main"), "nvidia-smi", "--version"), node.NewerDriverVersion)
}

func TestUUIDMissingFromProcfsIsReadFromNVML(t *testing.T) {
	n := suite.Node(t)
	node.HideUUID(t, node.GPUs[2])
	require.NoError(t, os.Remove(paths.GPUScan))
	in := n.RunPod(t, gpuPod(t, n, "unnamed", node.GPUResource, len(node.GPUs))).In["main"]
	assert.Equal(t, fencetest.SMIListing(fencetest.UUIDs(node.GPUs...)...), node.Must(t, in, "nvidia-smi", "-L"))
}

func TestAgentRescansWhenMIGDevicesChange(t *testing.T) {
	n := suite.Node(t)
	for name, instances := range map[string][]uint32{"two": {1, 2}, "three": {2, 3, 4}} {
		t.Run(name, func(t *testing.T) {
			migDevices := node.CreateMIGDevices(t, node.GPUs[1], instances...)
			allocated := migDevices[len(migDevices)-1]
			isAllocated := func(gpu inventory.ScannedGPU) bool { return gpu.UUID == allocated.UUID }
			require.NoError(t, node.WaitScan(t.Context(), func(report inventory.ScanReport) bool {
				return len(report.GPUs) == len(node.GPUs)+len(migDevices) && slices.ContainsFunc(report.GPUs, isAllocated)
			}))

			// The shim can use the published scan while the agent is not running.
			n.Agent.KillForTest(t)
			resource := "nvidia.com/mig-" + name
			n.RunPlugin(t, node.Plugin{Resource: resource, IDs: []string{allocated.UUID}})
			in := n.RunPod(t, gpuPod(t, n, name, resource, 1)).In["main"]
			fencetest.AssertExactly(t, in, fencetest.FencedNodes(migDevices...), allocated.Nodes())
		})
	}
}

func TestHungNVMLDoesNotBlockPodsOrEvents(t *testing.T) {
	n := suite.Node(t)
	pollInterval := node.Timeout() / 1000
	waitForDriverScan(t, node.DriverRoot, node.DriverVersion)
	require.NoError(t, node.WriteFile(node.NVMLHangFile, ""))
	t.Cleanup(func() { require.NoError(t, os.RemoveAll(node.NVMLHangFile)) })
	n.Agent.Stop(syscall.SIGTERM)
	require.NoError(t, n.Agent.Start(t.Context()))
	var hungPIDs []int
	require.Eventually(t, func() bool {
		hungPIDs = node.Processes(agent.ScanCommand)
		return len(hungPIDs) == 1
	}, node.Timeout(), pollInterval)

	assert.Contains(t, driverVersionInNewPod(t, n, "meanwhile"), node.DriverVersion)

	// The agent still sends Events.
	node.Configure(t, `fence.mode = "audit"`)
	pod := node.Pod("reported", node.Guarded, node.Privileged(node.Container("main")))
	n.RunPods(t, pod)
	_, err := n.WaitEvent(t.Context(), pod, "audit: ")
	require.NoError(t, err)
	assert.LessOrEqual(t, len(node.Processes(agent.ScanCommand)), 1)

	n.Agent.Stop(syscall.SIGTERM)
	require.Eventually(t, func() bool {
		return !slices.Contains(node.Processes(agent.ScanCommand), hungPIDs[0])
	}, node.Timeout(), pollInterval, "the scan process must exit when the agent exits")
	require.NoError(t, n.Agent.Start(t.Context()))
}

// The tests of "make test-gpu" rarely run on a real driver. Running them on the simulated driver keeps them working.
func TestHardwareTestsPassOnSimulatedDriver(t *testing.T) {
	suite.Node(t)
	node.CreateMIGDevices(t, node.GPUs[3], 1, 2)
	command := exec.CommandContext(t.Context(), "gpuguard-gpu.test", "-test.v")
	command.Env = append(os.Environ(), "PATH="+node.DriverRoot+"/usr/bin", "LD_LIBRARY_PATH="+node.DriverRoot+"/usr/lib64")
	output, err := command.CombinedOutput()
	require.NoError(t, err, "%s", output)
	assert.Contains(t, string(output), "--- PASS: TestAGrantedProcessGetsItsOwn")
}
