// Package incident reproduces three real failures of shared GPU nodes and measures
// what happens. The end-to-end tests check the measurements, and the demo prints them.
package incident

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/cgroup"
)

// Dockerd is the command line of a Docker daemon that needs no kernel modules or network.
var Dockerd = []string{"dockerd", "--iptables=false", "--bridge=none", "--storage-driver=vfs"}

// Access lists the GPUs that a process could access, by device minor number. It is decoded from the JSON output of
// "workload probe".
type Access struct {
	// Present lists the GPUs that have a device node.
	Present []int
	// Opened lists the GPUs that the process opened through an existing device node.
	Opened []int
	// OpenedAfterMknod lists the GPUs that the process opened through a device node that it created itself.
	OpenedAfterMknod []int
}

// Probe tries to open every GPU from inside a container.
func Probe(ctx context.Context, in node.Exec) (Access, error) {
	return runProbe(ctx, in, "workload", "probe", "/dev")
}

func runProbe(ctx context.Context, in node.Exec, command ...string) (access Access, err error) {
	output, err := in(ctx, command...)
	if err != nil {
		return access, err
	}
	err = json.Unmarshal([]byte(output), &access)
	return access, err
}

// Allocated returns the minor numbers of the GPUs that kubelet allocated to a container.
func Allocated(ctx context.Context, in node.Exec) ([]int, error) {
	uuids, err := in(ctx, "sh", "-c", "echo -n $"+node.AllocatedVariable)
	return node.Minors(strings.Split(uuids, ",")...), err
}

// Nested describes the access of a nested container, which is a container started by a Docker daemon inside a pod.
type Nested struct {
	Access

	// InPodCgroup is true if the container runs below the pod's cgroup, where the pod's limits and fence apply.
	InPodCgroup bool
}

// ProbeNested starts nested containers and reports their access. in must run commands in a container that has a
// Docker client.
func ProbeNested(ctx context.Context, in node.Exec, podUID string) (result Nested, err error) {
	err = node.Eventually(ctx, node.Timeout(), "dockerd to import the image", func() error {
		_, err := in(ctx, "docker", "import", "/nested.tar", "nested")
		return err
	})
	if err != nil {
		return result, err
	}

	// These flags give the same device access as --privileged. --privileged itself cannot be used: it also requests
	// every capability, and the test machine may lack some.
	dockerRun := []string{
		"docker", "run", "--network=none", "--memory=64m", "--device-cgroup-rule=a *:* rwm", "--volume=/dev:/outer-dev",
	}
	result.Access, err = runProbe(ctx, in, append(dockerRun, "--rm", "nested", "/workload", "probe", "/outer-dev")...)
	if err != nil {
		return result, err
	}

	// Start a second container with a unique argument, so that its process and cgroup can be found on the node.
	marker := rand.Text()
	if _, err := in(ctx, append(dockerRun, "--detach", "nested", "/workload", "pause", marker)...); err != nil {
		return result, err
	}
	err = node.Eventually(ctx, node.Timeout(), "the nested container to start", func() error {
		pids := node.Processes(marker)
		if len(pids) != 1 {
			return fmt.Errorf("%d processes have the marker argument, want 1", len(pids))
		}
		group, err := cgroup.Of(pids[0])
		result.InPodCgroup = strings.Contains(group.Path, "/pod"+podUID+"/")
		return err
	})
	return result, err
}

// CIPod describes a CI runner pod that has GPUs and a privileged Docker daemon.
type CIPod struct {
	// GPUs is the GPU limit of the runner container.
	GPUs int
	// Sidecar puts dockerd in a container of its own, which has no GPU limit.
	Sidecar bool
	// HostCgroups mounts the host's /sys/fs/cgroup, as many manifests do.
	HostCgroups bool
}

// FenceResult is the outcome of [NestedDocker].
type FenceResult struct {
	Nested

	// Allocated lists the minor numbers of the GPUs that kubelet allocated to the pod.
	Allocated []int
}

// NestedDocker reproduces the Fence incident: a nested container in a CI pod tries to open every GPU of the node.
func NestedDocker(ctx context.Context, n *node.Node, runtime node.Runtime, ci CIPod) (result FenceResult, err error) {
	image, err := n.DockerImage()
	if err != nil {
		return result, err
	}

	containers := []corev1.Container{node.WithGPUs(node.Privileged(node.Container("runner", Dockerd...)), ci.GPUs)}
	if ci.Sidecar {
		containers = []corev1.Container{
			node.WithGPUs(node.Container("runner"), ci.GPUs),
			node.Privileged(node.Container("dockerd", Dockerd...)),
		}
	}
	for i := range containers {
		containers[i].Image = image
	}
	pod := node.Pod("ci-"+string(runtime), runtime, containers...)
	pod.Spec.TerminationGracePeriodSeconds = new(int64(2))
	node.Mount(pod, "/run", corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}})
	if ci.HostCgroups {
		node.Mount(pod, cgroup.Mountpoint, corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: cgroup.Mountpoint}})
	}

	defer func() { err = errors.Join(err, n.Delete(ctx, pod)) }()
	if err := n.Start(ctx, pod); err != nil {
		return result, err
	}
	runner := node.In(pod, "runner")
	result.Allocated, err = Allocated(ctx, runner)
	if err != nil {
		return result, err
	}
	result.Nested, err = ProbeNested(ctx, runner, string(pod.UID))
	return result, err
}
