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

	"github.com/gpuguard/gpuguard/integration/incident"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/cgroup"
)

var (
	allGPUs    = []int{0, 1, 2, 3}
	first      = node.GPUs[0].UUID
	last       = node.GPUs[3].UUID
	privileged = container{name: "main", image: node.Image("base"), privileged: true}
)

func nestedDocker(t *testing.T, n *node.Node, runtime node.Runtime, ci incident.CIPod, uuids []string) incident.Nested {
	t.Helper()
	image, err := n.DockerImage()
	require.NoError(t, err)
	s := newSandbox(n)
	s.allocate(t, "runner", uuids...)
	s.run(t, runtime)
	defer s.remove(t)

	daemon := container{name: "runner", image: image, command: incident.Dockerd, privileged: true}
	if ci.HostCgroups {
		daemon.mounts = []*cri.Mount{{HostPath: cgroup.Mountpoint, ContainerPath: cgroup.Mountpoint}}
	}
	if ci.Sidecar {
		daemon.name = "dockerd"
	}
	runner := s.start(t, daemon)
	if ci.Sidecar {
		runner = s.start(t, container{name: "runner", image: image})
	}
	result, err := incident.ProbeNested(t.Context(), runner, s.uid())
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
	s := newSandbox(n)
	s.allocate(t, "main", first)
	s.run(t, node.Guarded)
	s.remove(t)
	// Kubelet makes a second sandbox in the same cgroup when the first has died.
	s.config.Metadata.Attempt++
	s.run(t, node.Guarded)
	assert.Equal(t, node.Minors(first), opened(t, s.start(t, privileged)))

	s.allocate(t, "main", last)
	later := container{name: "later", image: node.Image("base"), privileged: true}
	assert.Equal(t, node.Minors(last), opened(t, s.start(t, later)))

	require.NoError(t, os.Remove(node.DeviceCheckpoint))
	later.name = "after-the-record-is-lost"
	assert.Equal(t, node.Minors(last), opened(t, s.start(t, later)))
	assert.Equal(t, 1, devicePrograms(t, s.config.GetLinux().GetCgroupParent()))
}

func TestTheFenceOutlivesContainerd(t *testing.T) {
	n := suite.Node(t)
	s := newSandbox(n)
	s.allocate(t, "main", first)
	s.run(t, node.Guarded)
	in := s.start(t, privileged)

	n.Containerd.Stop(syscall.SIGKILL)
	require.NoError(t, n.Containerd.Start(t.Context()))
	assert.Equal(t, node.Minors(first), opened(t, in))
	// A device that is no GPU, and the node that all GPUs share.
	node.Must(t, in, "sh", "-c", ": < /dev/kmsg && head -c 1 /dev/loop*")
	assert.Contains(t, node.Must(t, in, "sh", "-c", "cat /dev/nvidiactl 2>&1 || true"), "No such device")
}

func TestTheRootOfAPrivilegedContainersCgroupsIsVacated(t *testing.T) {
	n := suite.Node(t)
	s := newSandbox(n)
	s.allocate(t, "main", first)
	s.run(t, node.Guarded)
	assert.Contains(t, node.Must(t, s.start(t, privileged), "cat", "/proc/1/cgroup"), "0::/init\n")
	assert.Contains(t, node.Must(t, s.start(t, container{name: "plain", image: node.Image("base")}), "cat", "/proc/1/cgroup"), "0::/\n")
}

func TestASharedParentIsNeverFenced(t *testing.T) {
	n := suite.Node(t)
	s := newSandbox(n)
	s.config.Linux.CgroupParent = "/shared"
	s.allocate(t, "main", first)
	s.run(t, node.Guarded)
	assert.Equal(t, node.Minors(first), opened(t, s.start(t, privileged)))
	assert.Zero(t, devicePrograms(t, "/shared"))
}
