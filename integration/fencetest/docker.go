package fencetest

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/gpuguard/gpuguard/integration/incident"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/cgroup"
	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

// rearrange is an entrypoint that, like docker:dind's, empties the root of its
// cgroups, hands the controllers down and shares its mounts.
const rearrange = `set -e
mount -t tmpfs tmpfs /tmp
if cd /sys/fs/cgroup && [ -f cgroup.controllers ]; then
	mkdir -p init
	for pid in $(cat cgroup.procs); do echo $pid >init/cgroup.procs || true; done
	for controller in $(cat cgroup.controllers); do echo +$controller >cgroup.subtree_control; done
fi
mount --make-rshared /
exec "$@"`

const daemonMemory = 512 << 20

// DockerPod is a CI pod with a Docker daemon in an image that has nothing from NVIDIA.
type DockerPod struct {
	incident.CIPod

	// Current is the newest Docker, in a sidecar, in place of Debian's.
	Current bool
	// Rearranges starts the daemon through an entrypoint like docker:dind's.
	Rearranges bool
}

// Pod returns the pod. Its "runner" has the client.
func (d DockerPod) Pod(t *testing.T, n *node.Node, name string) *corev1.Pod {
	t.Helper()
	runner, daemon := node.WithGPUs(node.Container("runner"), d.GPUs), node.Privileged(node.Container("dockerd", incident.Dockerd...))
	if d.Current {
		daemon.Image, runner.Image = n.CurrentDockerImages(t)
		// Its static runc has no libseccomp.
		daemon.Command = append(slices.Clone(daemon.Command), "--ip6tables=false", "--userland-proxy=false", "--seccomp-profile=unconfined")
	} else {
		var err error
		daemon.Image, err = n.DockerImage()
		require.NoError(t, err)
		runner.Image = daemon.Image
	}
	if d.Rearranges {
		daemon.Command = append([]string{"sh", "-c", rearrange, "sh"}, daemon.Command...)
	}
	// Both exec into the container before the daemon is up, and the first stays.
	daemon.Lifecycle = &corev1.Lifecycle{PostStart: &corev1.LifecycleHandler{Exec: &corev1.ExecAction{Command: []string{"sh", "-c", "sleep 1000 >/dev/null 2>&1 &"}}}}
	daemon.StartupProbe = &corev1.Probe{ProbeHandler: corev1.ProbeHandler{Exec: &corev1.ExecAction{Command: []string{"test", "-S", "/run/docker.sock"}}}, PeriodSeconds: 1, TimeoutSeconds: 60, FailureThreshold: 600}
	daemon.Resources.Limits = corev1.ResourceList{corev1.ResourceMemory: *resource.NewQuantity(daemonMemory, resource.BinarySI)}
	if !d.Sidecar && !d.Current {
		daemon.Name, daemon.Resources.Limits[node.GPUResource] = runner.Name, runner.Resources.Limits[node.GPUResource]
		// It keeps the pod running when the daemon is killed.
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

// Docker waits for the daemon that a container's client reaches, and returns a
// function that gives an Exec for "docker run" with some flags.
func Docker(t *testing.T, client node.Exec) func(flags ...string) node.Exec {
	t.Helper()
	require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "dockerd", func() error {
		_, err := client(t.Context(), "sh", "-c", "test -S /run/docker.sock && docker import /nested.tar nested")
		return err
	}))
	return func(flags ...string) node.Exec {
		return func(ctx context.Context, command ...string) (string, error) {
			return client(ctx, slices.Concat([]string{"docker", "run", "--rm", "--network=none"}, flags, []string{"nested"}, command)...)
		}
	}
}

// Environment is a kind of node.
type Environment struct {
	*node.Node

	// Run starts a pod, and returns the GPUs that its runner got.
	Run func(*testing.T, *corev1.Pod) (node.Running, []inventory.GPU)
	// NoControllers is set where there are no memory limits.
	NoControllers bool
	// Disturb, if set, is called while a nested container runs.
	Disturb func(*testing.T)
}

// UnderKubelet is the environment of a node that has a kubelet.
func UnderKubelet(n *node.Node) Environment {
	return Environment{Node: n, Run: func(t *testing.T, pod *corev1.Pod) (node.Running, []inventory.GPU) {
		t.Helper()
		running := n.RunPod(t, pod)
		return running, Allocated(t, running.In["runner"])
	}}
}

// NestedDocker checks all that a pod's own Docker daemon is promised.
func NestedDocker(t *testing.T, env Environment) {
	t.Helper()
	for i, c := range []struct {
		name string
		DockerPod
	}{
		{"debian-direct-1-gpu", DockerPod{CIPod: incident.CIPod{GPUs: 1}}},
		{"debian-rearranging-2-gpus-host-cgroups", DockerPod{CIPod: incident.CIPod{GPUs: 2, Sidecar: true, HostCgroups: true}, Rearranges: true}},
		{"current-direct-2-gpus-host-cgroups", DockerPod{CIPod: incident.CIPod{GPUs: 2, HostCgroups: true}, Current: true}},
		{"current-rearranging-1-gpu", DockerPod{CIPod: incident.CIPod{GPUs: 1}, Current: true, Rearranges: true}},
	} {
		t.Run(c.name, func(t *testing.T) {
			pod, own := env.Run(t, c.Pod(t, env.Node, c.name))
			require.Len(t, own, c.GPUs)
			client := pod.In["runner"]
			run := Docker(t, client)
			checkRequests(t, client, run, own, c.Current)
			checkStaying(t, env, client, run, own)
			if !env.NoControllers {
				checkMemory(t, run, pod.UID)
			}
			pod.Delete()
			requireNoCgroups(t, pod.UID, env.Kubelet != nil)
		})
		// The node's disk has no room for both Dockers.
		if i%2 == 1 && env.API != nil {
			require.NoError(t, env.RemoveImages(t.Context()))
		}
	}
}

func checkRequests(t *testing.T, client node.Exec, run func(...string) node.Exec, own []inventory.GPU, current bool) {
	t.Helper()
	last := own[len(own)-1:]
	requests := map[string][]inventory.GPU{"--gpus=all": own, "--gpus=1": own[:1], "--gpus=device=0": own[:1], "--gpus=device=" + last[0].UUID: last}
	if current {
		requests["--device=nvidia.com/gpu=all"] = own
	}
	for flag, wanted := range requests {
		assert.Equal(t, Listing(UUIDs(wanted...)...), node.Must(t, run(flag), "nvidia-smi", "-L"), flag)
	}
	const byVariable = `docker run --rm --network=none --gpus "\"device=$NVIDIA_VISIBLE_DEVICES\"" nested sh -c 'nvidia-smi -L | busybox wc -l'`
	assert.Equal(t, fmt.Sprintln(len(own)), node.Must(t, client, "sh", "-c", byVariable))
	// The container's other rules stay as Docker made them. No driver has the made-up major.
	usual := []inventory.DeviceNode{{Path: "/dev/null", Major: 1, Minor: 3}, {Path: "/dev/tty", Major: 5}, {Path: "by a rule", Major: 389}}
	refused := []inventory.DeviceNode{{Path: "/dev/kmsg", Major: 1, Minor: 11}, {Path: "for reading", Major: 389, Minor: 1}}
	oneGPU := run("--gpus=device="+last[0].UUID, "--device-cgroup-rule=c 389:0 rw", "--device-cgroup-rule=c 389:* r")
	assert.Equal(t, Paths(append(Nodes(last...), usual...)), Opened(t, oneGPU, slices.Concat(Guarded(), usual, refused)))
	// Only the route of the prestart hook has dockerd set the variable.
	assert.Equal(t, current, node.Must(t, run("--gpus=all"), "sh", "-c", "echo -n $NVIDIA_VISIBLE_DEVICES") == "", "whether --gpus goes through CDI")

	foreign := node.GPUs[slices.IndexFunc(node.GPUs, func(gpu inventory.GPU) bool { return !slices.Contains(own, gpu) })]
	_, err := run("--gpus=device="+foreign.UUID)(t.Context(), "nvidia-smi", "-L")
	require.ErrorContains(t, err, "is not among this pod's GPUs, which are: 0 ("+own[0].UUID+")")
	assert.ErrorContains(t, err, last[0].UUID)
}

// checkStaying leaves a container running, for the pod's deletion to find.
func checkStaying(t *testing.T, env Environment, client node.Exec, run func(...string) node.Exec, own []inventory.GPU) {
	t.Helper()
	// These are the devices that --privileged gives. That flag itself also asks
	// for every capability, and the machine may lack some.
	node.Must(t, run("--detach", "--name=stays", "--gpus=all", "--device-cgroup-rule=a *:* rwm"), "workload", "pause")
	if env.Disturb != nil {
		env.Disturb(t)
	}
	staying := func(ctx context.Context, command ...string) (string, error) {
		return client(ctx, append([]string{"docker", "exec", "stays"}, command...)...)
	}
	assert.Equal(t, Paths(Nodes(own...)), Opened(t, staying, Guarded()))
}

func checkMemory(t *testing.T, run func(...string) node.Exec, podUID string) {
	t.Helper()
	const readLimit = "cd /sys/fs/cgroup; busybox cat memory.max 2>/dev/null || busybox cat memory/memory.limit_in_bytes"
	assert.Equal(t, "67108864\n", node.Must(t, run("--memory=64m", "--gpus=all"), "sh", "-c", readLimit))

	_, err := run()(t.Context(), "workload", "hog")
	require.Error(t, err, "a nested container with no limit of its own took twice the pod's")
	// The kernel may kill the daemon too, so the client cannot tell why.
	dirs := podCgroups(podUID)
	peakFile := dirs[0] + "/memory.peak"
	if !cgroup.Unified() {
		peakFile = dirs[slices.IndexFunc(dirs, func(dir string) bool { return strings.Contains(dir, "/memory/") })] + "/memory.max_usage_in_bytes"
	}
	text, err := os.ReadFile(peakFile)
	require.NoError(t, err)
	peak, err := strconv.Atoi(strings.TrimSpace(string(text)))
	require.NoError(t, err)
	assert.InEpsilon(t, daemonMemory, peak, 0.25, "the most memory that the pod has used")
}

// podCgroups lists the pod's cgroups in all hierarchies, parents first.
func podCgroups(uid string) (dirs []string) {
	_ = filepath.WalkDir(cgroup.Mountpoint, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() && strings.Contains(strings.ReplaceAll(path, "_", "-"), "pod"+uid) {
			dirs = append(dirs, path)
		}
		return nil
	})
	return dirs
}

func requireNoCgroups(t *testing.T, podUID string, hasKubelet bool) {
	t.Helper()
	require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "the pod's cgroups to go", func() error {
		// The pod's own cgroup is kubelet's to remove.
		if left := podCgroups(podUID); len(left) > 1 || len(left) == 1 && hasKubelet {
			return errors.New(strings.Join(left, "\n"))
		}
		return nil
	}))
	assert.NoDirExists(t, cgroup.Mountpoint+"/docker")
	assert.NoDirExists(t, cgroup.Mountpoint+"/memory/docker")
}
