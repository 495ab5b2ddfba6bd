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
	allGPUs    = []int{0, 1, 2, 3}
	first      = node.GPUs[0].UUID
	last       = node.GPUs[3].UUID
	privileged = node.CRIContainer{Name: "main", Image: node.Image("base"), Privileged: true}
)

func nestedDocker(t *testing.T, n *node.Node, runtime node.Runtime, ci incident.CIPod, uuids []string) incident.Nested {
	t.Helper()
	image, err := n.DockerImage()
	require.NoError(t, err)
	s := n.NewSandbox()
	s.Allocate(t, "runner", uuids...)
	s.Run(t, runtime)
	defer s.Remove(t)

	daemon := node.CRIContainer{Name: "runner", Image: image, Command: incident.Dockerd, Privileged: true}
	if ci.HostCgroups {
		daemon.Mounts = []*cri.Mount{{HostPath: cgroup.Mountpoint, ContainerPath: cgroup.Mountpoint}}
	}
	if ci.Sidecar {
		daemon.Name = "dockerd"
	}
	runner := s.Start(t, daemon)
	if ci.Sidecar {
		runner = s.Start(t, node.CRIContainer{Name: "runner", Image: image})
	}
	result, err := incident.ProbeNested(t.Context(), runner, s.UID())
	require.NoError(t, err)
	return result
}

func TestNestedDockerIncident(t *testing.T) {
	n := suite.Node(t)
	for name, ci := range map[string]incident.CIPod{
		"1 GPU, dockerd in the runner": {GPUs: 1},
		"2 GPUs, dockerd in a sidecar": {GPUs: 2, Sidecar: true},
		"the host's cgroups mounted":   {GPUs: 1, HostCgroups: true},
	} {
		t.Run(name, func(t *testing.T) {
			uuids := []string{first, last}[:ci.GPUs]
			stock := nestedDocker(t, n, node.Stock, ci, uuids)
			require.Equal(t, allGPUs, stock.Opened, "the fault, on the stock runtime")
			require.Equal(t, allGPUs, stock.OpenedAfterMknod)
			require.False(t, stock.InPodCgroup)

			guarded := nestedDocker(t, n, node.Guarded, ci, uuids)
			assert.Equal(t, node.Minors(uuids...), guarded.Opened)
			assert.Equal(t, node.Minors(uuids...), guarded.OpenedAfterMknod)
			assert.True(t, guarded.InPodCgroup)
		})
	}
	n.RequireNoLeftovers(t)
}

func opened(t *testing.T, in node.Exec) []int {
	t.Helper()
	access, err := incident.Probe(t.Context(), in)
	require.NoError(t, err)
	return access.OpenedAfterMknod
}

func devicePrograms(t *testing.T, group string) int {
	t.Helper()
	dir, err := os.Open(cgroup.Mountpoint + group)
	require.NoError(t, err)
	defer dir.Close()
	attached, err := link.QueryPrograms(link.QueryOptions{Target: int(dir.Fd()), Attach: ebpf.AttachCGroupDevice})
	require.NoError(t, err)
	return len(attached.Programs)
}

func TestAPodHasOneProgramThatFollowsKubelet(t *testing.T) {
	n := suite.Node(t)
	s := n.NewSandbox()
	s.Allocate(t, "main", first)
	s.Run(t, node.Guarded)
	s.Remove(t)
	// Kubelet makes a second sandbox in the same cgroup when the first has died.
	s.Config.Metadata.Attempt++
	s.Run(t, node.Guarded)
	assert.Equal(t, node.Minors(first), opened(t, s.Start(t, privileged)))

	s.Allocate(t, "main", last)
	later := node.CRIContainer{Name: "later", Image: node.Image("base"), Privileged: true}
	assert.Equal(t, node.Minors(last), opened(t, s.Start(t, later)))

	require.NoError(t, os.Remove(node.DeviceCheckpoint))
	later.Name = "after-the-record-is-lost"
	assert.Equal(t, node.Minors(last), opened(t, s.Start(t, later)))
	assert.Equal(t, 1, devicePrograms(t, s.Config.GetLinux().GetCgroupParent()))
}

func TestTheFenceOutlivesContainerd(t *testing.T) {
	n := suite.Node(t)
	s := n.NewSandbox()
	s.Allocate(t, "main", first)
	s.Run(t, node.Guarded)
	in := s.Start(t, privileged)

	n.Containerd.Stop(syscall.SIGKILL)
	require.NoError(t, n.Containerd.Start(t.Context()))
	assert.Equal(t, node.Minors(first), opened(t, in))
	// A device that is no GPU, and the node that all GPUs share.
	node.Must(t, in, "sh", "-c", ": < /dev/kmsg && head -c 1 /dev/loop*")
	assert.Contains(t, node.Must(t, in, "sh", "-c", "cat /dev/nvidiactl 2>&1 || true"), "No such device")
}

func TestTheRootOfAPrivilegedContainersCgroupsIsVacated(t *testing.T) {
	n := suite.Node(t)
	s := n.NewSandbox()
	s.Allocate(t, "main", first)
	s.Run(t, node.Guarded)
	assert.Contains(t, node.Must(t, s.Start(t, privileged), "cat", "/proc/1/cgroup"), "0::/init\n")
	assert.Contains(t, node.Must(t, s.Start(t, node.CRIContainer{Name: "plain", Image: node.Image("base")}), "cat", "/proc/1/cgroup"), "0::/\n")
}

func TestASharedParentIsNeverFenced(t *testing.T) {
	n := suite.Node(t)
	s := n.NewSandbox()
	s.Config.Linux.CgroupParent = "/shared"
	s.Allocate(t, "main", first)
	s.Run(t, node.Guarded)
	assert.Equal(t, node.Minors(first), opened(t, s.Start(t, privileged)))
	assert.Zero(t, devicePrograms(t, "/shared"))
}

func TestTheKernelAgreesWithTheGrant(t *testing.T) {
	suite.Node(t)
	fencetest.KernelAgreesWithTheGrant(t)
}

func TestTheFenceFollowsALateDriver(t *testing.T) {
	n := suite.Node(t)
	fencetest.FollowsALateDriver(t, n, func() node.Exec {
		s := n.NewSandbox()
		node.WriteCheckpoint(t)
		s.Run(t, node.Guarded)
		return s.Start(t, privileged)
	})
}
