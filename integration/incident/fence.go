// Package incident plays three real failures of shared GPU nodes and measures
// what happens. The end-to-end tests judge the measurements; the demo prints them.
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

// Dockerd starts a daemon that needs no kernel modules or network.
var Dockerd = []string{"dockerd", "--iptables=false", "--bridge=none", "--storage-driver=vfs"}

// Access is which GPUs a process could reach, by minor.
type Access struct {
	Present, Opened, OpenedAfterMknod []int
}

// Probe tries every GPU from inside a container.
func Probe(ctx context.Context, in node.Exec) (Access, error) {
	return runProbe(ctx, in, "workload", "probe", "/dev")
}

func runProbe(ctx context.Context, in node.Exec, command ...string) (access Access, err error) {
	output, err := in(ctx, command...)
	if err != nil {
		return access, err
	}
	return access, json.Unmarshal([]byte(output), &access)
}

// Allocated returns the minors that kubelet gave a container.
func Allocated(ctx context.Context, in node.Exec) ([]int, error) {
	uuids, err := in(ctx, "sh", "-c", "echo -n $"+node.AllocatedVariable)
	return node.Minors(strings.Split(uuids, ",")...), err
}

// Nested is what a container inside a pod's own Docker daemon could do.
type Nested struct {
	Access

	// InPodCgroup is whether the pod's limits and its fence bind it.
	InPodCgroup bool
}

// ProbeNested runs containers through the Docker client that in reaches.
func ProbeNested(ctx context.Context, in node.Exec, podUID string) (result Nested, err error) {
	err = node.Eventually(ctx, node.Timeout(), "dockerd", func() error {
		_, err := in(ctx, "docker", "import", "/nested.tar", "nested")
		return err
	})
	if err != nil {
		return result, err
	}
	// These are the devices that --privileged gives. That flag itself also asks
	// for every capability, and the machine may lack some.
	run := []string{"docker", "run", "--network=none", "--memory=64m", "--device-cgroup-rule=a *:* rwm", "--volume=/dev:/outer-dev"}
	if result.Access, err = runProbe(ctx, in, append(run, "--rm", "nested", "/workload", "probe", "/outer-dev")...); err != nil {
		return result, err
	}
	marker := rand.Text()
	if _, err := in(ctx, append(run, "--detach", "nested", "/workload", "pause", marker)...); err != nil {
		return result, err
	}
	err = node.Eventually(ctx, node.Timeout(), "the nested container", func() error {
		pids := node.Processes(marker)
		if len(pids) != 1 {
			return fmt.Errorf("%d processes have its marker", len(pids))
		}
		group, err := cgroup.Of(pids[0])
		result.InPodCgroup = strings.Contains(group.Path, "/pod"+podUID+"/")
		return err
	})
	return result, err
}

// CIPod is a CI runner with some GPUs and a privileged Docker daemon.
type CIPod struct {
	GPUs int
	// Sidecar puts dockerd in a container of its own, which has no GPU limit.
	Sidecar bool
	// HostCgroups mounts the host's /sys/fs/cgroup, as many manifests do.
	HostCgroups bool
}

// FenceResult is the outcome of [NestedDocker].
type FenceResult struct {
	Nested

	// Allocated is the minors that kubelet gave the pod.
	Allocated []int
}

// NestedDocker is the first incident: a CI job's container reaches for every GPU of the node.
func NestedDocker(ctx context.Context, n *node.Node, runtime node.Runtime, ci CIPod) (result FenceResult, err error) {
	image, err := n.DockerImage()
	if err != nil {
		return result, err
	}
	containers := []corev1.Container{node.WithGPUs(node.Privileged(node.Container("runner", Dockerd...)), ci.GPUs)}
	if ci.Sidecar {
		containers = []corev1.Container{node.WithGPUs(node.Container("runner"), ci.GPUs), node.Privileged(node.Container("dockerd", Dockerd...))}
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
	if result.Allocated, err = Allocated(ctx, runner); err != nil {
		return result, err
	}
	result.Nested, err = ProbeNested(ctx, runner, string(pod.UID))
	return result, err
}
