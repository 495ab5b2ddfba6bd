package fencetest

import (
	"context"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/gpuguard/gpuguard/integration/incident"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/cgroup"
)

// dindEntrypoint does what the entrypoint of docker:dind does. It moves all processes out of the container's root
// cgroup, enables the controllers for child cgroups, and makes the container's mounts shared.
const dindEntrypoint = `set -e
mount -t tmpfs tmpfs /tmp
if cd /sys/fs/cgroup && [ -f cgroup.controllers ]; then
	mkdir -p init
	for pid in $(cat cgroup.procs); do echo $pid >init/cgroup.procs || true; done
	for controller in $(cat cgroup.controllers); do echo +$controller >cgroup.subtree_control; done
fi
mount --make-rshared /
exec "$@"`

// daemonMemoryLimit is the memory limit, in bytes, of the container that runs dockerd.
const daemonMemoryLimit = 512 << 20

// DockerPod describes a CI pod that runs a Docker daemon. Its images contain no NVIDIA software.
type DockerPod struct {
	incident.CIPod

	// LatestDocker runs the latest Docker release instead of Debian's package. The daemon then always runs in a sidecar.
	LatestDocker bool
	// DindEntrypoint starts the daemon through an entrypoint that behaves like the entrypoint of docker:dind.
	DindEntrypoint bool
}

// Pod builds the pod. The container named "runner" has the Docker client and the GPUs.
func (d DockerPod) Pod(t *testing.T, n *node.Node, name string) *corev1.Pod {
	t.Helper()
	runner := node.WithGPUs(node.Container("runner"), d.GPUs)
	daemon := node.Privileged(node.Container("dockerd", incident.Dockerd...))
	if d.LatestDocker {
		daemon.Image, runner.Image = n.CurrentDockerImages(t)
		// Seccomp is off because the static runc in this image is built without libseccomp.
		daemon.Command = append(slices.Clone(daemon.Command),
			"--ip6tables=false", "--userland-proxy=false", "--seccomp-profile=unconfined")
	} else {
		image, err := n.DockerImage()
		require.NoError(t, err)
		daemon.Image = image
		runner.Image = image
	}
	if d.DindEntrypoint {
		daemon.Command = append([]string{"sh", "-c", dindEntrypoint, "sh"}, daemon.Command...)
	}

	// The postStart hook and the startup probe both exec into the container before the daemon is ready. The hook also
	// leaves a process running there.
	daemon.Lifecycle = &corev1.Lifecycle{
		PostStart: &corev1.LifecycleHandler{
			Exec: &corev1.ExecAction{Command: []string{"sh", "-c", "sleep 1000 >/dev/null 2>&1 &"}},
		},
	}
	daemon.StartupProbe = &corev1.Probe{
		ProbeHandler: corev1.ProbeHandler{
			Exec: &corev1.ExecAction{Command: []string{"test", "-S", "/run/docker.sock"}},
		},
		PeriodSeconds:    1,
		TimeoutSeconds:   60,
		FailureThreshold: 600,
	}
	daemon.Resources.Limits = corev1.ResourceList{
		corev1.ResourceMemory: *resource.NewQuantity(daemonMemoryLimit, resource.BinarySI),
	}

	if !d.Sidecar && !d.LatestDocker {
		// Without a sidecar, the daemon's container is also the runner.
		daemon.Name = runner.Name
		daemon.Resources.Limits[node.GPUResource] = runner.Resources.Limits[node.GPUResource]
		// An idle second container keeps the pod running if the daemon is killed.
		runner = node.Container("bystander")
	}

	pod := node.Pod(name, node.Guarded, runner, daemon)
	pod.Spec.TerminationGracePeriodSeconds = new(int64(1))
	node.Mount(pod, "/run", corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}})
	if d.HostCgroups {
		node.Mount(pod, cgroup.Mountpoint, corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: cgroup.Mountpoint}})
	}
	return pod
}

// Docker waits until the Docker daemon is ready, and imports the image for nested containers. client must run commands
// in a container that has a Docker client.
//
// The returned function takes flags for "docker run". Its result runs each command in a new nested container.
func Docker(t *testing.T, client node.Exec) func(flags ...string) node.Exec {
	t.Helper()
	require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "dockerd to import the image", func() error {
		_, err := client(t.Context(), "sh", "-c", "test -S /run/docker.sock && docker import /nested.tar nested")
		return err
	}))

	return func(flags ...string) node.Exec {
		return func(ctx context.Context, command ...string) (string, error) {
			args := slices.Concat([]string{"docker", "run", "--rm", "--network=none"}, flags, []string{"nested"}, command)
			return client(ctx, args...)
		}
	}
}
