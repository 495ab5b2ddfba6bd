package cgroupv2

import (
	"os"
	"syscall"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuguard/gpuguard/integration/fencetest"
	"github.com/gpuguard/gpuguard/integration/incident"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/cgroup"
)

var (
	allMinors  = []int{0, 1, 2, 3}
	firstUUID  = node.GPUs[0].UUID
	lastUUID   = node.GPUs[3].UUID
	privileged = node.CRIContainer{Name: "main", Image: node.Image("base"), Privileged: true}
)

// probeNestedDocker runs a CI pod with the given GPUs, and reports what a Docker container inside it can access.
func probeNestedDocker(t *testing.T, n *node.Node, runtime node.Runtime, ciPod incident.CIPod, uuids []string) incident.Nested {
	t.Helper()
	image, err := n.DockerImage()
	require.NoError(t, err)
	sandbox := n.NewSandbox()
	sandbox.Allocate(t, "runner", uuids...)
	sandbox.Run(t, runtime)
	defer sandbox.Remove(t)

	daemon := node.CRIContainer{Name: "runner", Image: image, Command: incident.Dockerd, Privileged: true}
	if ciPod.HostCgroups {
		daemon.Mounts = []*cri.Mount{{HostPath: cgroup.Mountpoint, ContainerPath: cgroup.Mountpoint}}
	}
	if ciPod.Sidecar {
		daemon.Name = "dockerd"
	}
	runner := sandbox.Start(t, daemon)
	if ciPod.Sidecar {
		runner = sandbox.Start(t, node.CRIContainer{Name: "runner", Image: image})
	}

	result, err := incident.ProbeNested(t.Context(), runner, sandbox.UID())
	require.NoError(t, err)
	return result
}

func TestNestedDockerIncident(t *testing.T) {
	n := suite.Node(t)
	uuids := []string{firstUUID, lastUUID}
	tests := map[string]incident.CIPod{
		"1 GPU, dockerd in the runner": {GPUs: 1},
		"2 GPUs, dockerd in a sidecar": {GPUs: 2, Sidecar: true},
		"the host's cgroups mounted":   {GPUs: 1, HostCgroups: true},
	}
	for name, ciPod := range tests {
		t.Run(name, func(t *testing.T) {
			allocated := uuids[:ciPod.GPUs]
			stock := probeNestedDocker(t, n, node.Stock, ciPod, allocated)
			require.Equal(t, allMinors, stock.Opened, "the nested container must open all GPUs on the stock shim")
			require.Equal(t, allMinors, stock.OpenedAfterMknod)
			require.False(t, stock.InPodCgroup)

			guarded := probeNestedDocker(t, n, node.Guarded, ciPod, allocated)
			assert.Equal(t, node.Minors(allocated...), guarded.Opened)
			assert.Equal(t, node.Minors(allocated...), guarded.OpenedAfterMknod)
			assert.True(t, guarded.InPodCgroup)
		})
	}
	n.RequireNoLeftovers(t)
}

// openableMinors returns the minor numbers of the GPUs that a container can open after it creates their device nodes.
func openableMinors(t *testing.T, in node.Exec) []int {
	t.Helper()
	access, err := incident.Probe(t.Context(), in)
	require.NoError(t, err)
	return access.OpenedAfterMknod
}

// countDevicePrograms returns the number of BPF device programs that are attached to a cgroup.
func countDevicePrograms(t *testing.T, cgroupPath string) int {
	t.Helper()
	dir, err := os.Open(cgroup.Mountpoint + cgroupPath)
	require.NoError(t, err)
	defer dir.Close()
	attached, err := link.QueryPrograms(link.QueryOptions{Target: int(dir.Fd()), Attach: ebpf.AttachCGroupDevice})
	require.NoError(t, err)
	return len(attached.Programs)
}

func TestPodKeepsOneDeviceProgramWhenAllocationChanges(t *testing.T) {
	n := suite.Node(t)
	sandbox := n.NewSandbox()
	sandbox.Allocate(t, "main", firstUUID)
	sandbox.Run(t, node.Guarded)
	sandbox.Remove(t)

	// When a pod's sandbox dies, kubelet creates a second sandbox in the same cgroup.
	sandbox.Config.Metadata.Attempt++
	sandbox.Run(t, node.Guarded)
	assert.Equal(t, node.Minors(firstUUID), openableMinors(t, sandbox.Start(t, privileged)))

	sandbox.Allocate(t, "main", lastUUID)
	later := node.CRIContainer{Name: "later", Image: node.Image("base"), Privileged: true}
	assert.Equal(t, node.Minors(lastUUID), openableMinors(t, sandbox.Start(t, later)))

	require.NoError(t, os.Remove(node.DeviceCheckpoint))
	later.Name = "after-the-record-is-lost"
	assert.Equal(t, node.Minors(lastUUID), openableMinors(t, sandbox.Start(t, later)))
	assert.Equal(t, 1, countDevicePrograms(t, sandbox.Config.GetLinux().GetCgroupParent()))
}

func TestFenceSurvivesContainerdRestart(t *testing.T) {
	n := suite.Node(t)
	sandbox := n.NewSandbox()
	sandbox.Allocate(t, "main", firstUUID)
	sandbox.Run(t, node.Guarded)
	in := sandbox.Start(t, privileged)

	n.Containerd.Stop(syscall.SIGKILL)
	require.NoError(t, n.Containerd.Start(t.Context()))
	assert.Equal(t, node.Minors(firstUUID), openableMinors(t, in))

	// The fence still allows devices that are not GPUs.
	node.Must(t, in, "sh", "-c", ": < /dev/kmsg && head -c 1 /dev/loop*")
	// It also allows /dev/nvidiactl, which all GPUs share. Opening it fails only because there is no real driver.
	assert.Contains(t, node.Must(t, in, "sh", "-c", "cat /dev/nvidiactl 2>&1 || true"), "No such device")
}

func TestOnlyPrivilegedContainerStartsInLeafCgroup(t *testing.T) {
	n := suite.Node(t)
	sandbox := n.NewSandbox()
	sandbox.Allocate(t, "main", firstUUID)
	sandbox.Run(t, node.Guarded)

	inPrivileged := sandbox.Start(t, privileged)
	assert.Contains(t, node.Must(t, inPrivileged, "cat", "/proc/1/cgroup"), "0::/init\n")
	inPlain := sandbox.Start(t, node.CRIContainer{Name: "plain", Image: node.Image("base")})
	assert.Contains(t, node.Must(t, inPlain, "cat", "/proc/1/cgroup"), "0::/\n")
}

func TestFenceIsNotAttachedToSharedParentCgroup(t *testing.T) {
	n := suite.Node(t)
	sandbox := n.NewSandbox()
	sandbox.Config.Linux.CgroupParent = "/shared"
	sandbox.Allocate(t, "main", firstUUID)
	sandbox.Run(t, node.Guarded)

	assert.Equal(t, node.Minors(firstUUID), openableMinors(t, sandbox.Start(t, privileged)))
	assert.Zero(t, countDevicePrograms(t, "/shared"))
}

func TestKernelEnforcesGrant(t *testing.T) {
	suite.Node(t)
	fencetest.CheckRandomDeviceFilters(t)
}

func TestFenceIsUpdatedWhenDriverLoadsLate(t *testing.T) {
	n := suite.Node(t)
	fencetest.CheckLateDriverLoad(t, n, func() node.Exec {
		sandbox := n.NewSandbox()
		node.WriteCheckpoint(t)
		sandbox.Run(t, node.Guarded)
		return sandbox.Start(t, privileged)
	})
}
