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

	"github.com/gpuguard/gpuguard/integration/incident"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/cgroup"
	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

// Environment adapts [NestedDocker] to one kind of test node.
type Environment struct {
	*node.Node

	// Run starts a pod. It returns the running pod and the GPUs that were allocated to the "runner" container.
	Run func(*testing.T, *corev1.Pod) (node.Running, []inventory.GPU)
	// NoControllers is true if the node has no cgroup controllers, and so cannot enforce memory limits.
	NoControllers bool
	// Disturb, if set, is called while a nested container is running, before the container's device access is checked.
	WhileRunning func(*testing.T)
}

// UnderKubelet returns the Environment for a node that has a kubelet.
func UnderKubelet(n *node.Node) Environment {
	return Environment{
		Node: n,
		Run: func(t *testing.T, pod *corev1.Pod) (node.Running, []inventory.GPU) {
			t.Helper()
			running := n.RunPod(t, pod)
			return running, Allocated(t, running.In["runner"])
		},
	}
}

// NestedDocker checks gpuguard's support for a Docker daemon inside a pod: GPU requests, the fence, memory limits and
// the removal of cgroups. It runs a subtest for each of several ways to set up the daemon.
func NestedDocker(t *testing.T, env Environment) {
	t.Helper()
	cases := []struct {
		name   string
		docker DockerPod
	}{
		{
			name:   "debian-direct-1-gpu",
			docker: DockerPod{CIPod: incident.CIPod{GPUs: 1}},
		},
		{
			name:   "debian-rearranging-2-gpus-host-cgroups",
			docker: DockerPod{CIPod: incident.CIPod{GPUs: 2, Sidecar: true, HostCgroups: true}, DindEntrypoint: true},
		},
		{
			name:   "current-direct-2-gpus-host-cgroups",
			docker: DockerPod{CIPod: incident.CIPod{GPUs: 2, HostCgroups: true}, LatestDocker: true},
		},
		{
			name:   "current-rearranging-1-gpu",
			docker: DockerPod{CIPod: incident.CIPod{GPUs: 1}, LatestDocker: true, DindEntrypoint: true},
		},
	}
	for i, c := range cases {
		t.Run(c.name, func(t *testing.T) {
			pod, podGPUs := env.Run(t, c.docker.Pod(t, env.Node, c.name))
			require.Len(t, podGPUs, c.docker.GPUs)
			client := pod.In["runner"]
			dockerRun := Docker(t, client)

			checkGPURequests(t, client, dockerRun, podGPUs, c.docker.LatestDocker)
			checkDetachedContainer(t, env, client, dockerRun, podGPUs)
			if !env.NoControllers {
				checkMemoryLimits(t, dockerRun, pod.UID)
			}

			pod.Delete()
			requireNoCgroups(t, pod.UID, env.Kubelet != nil)
		})

		// Each Docker version has two cases, and the node's disk is too small for the images of both versions.
		lastCaseOfVersion := i%2 == 1
		if lastCaseOfVersion && env.API != nil {
			require.NoError(t, env.RemoveImages(t.Context()))
		}
	}
}

// dockerRunFunc is the function that [Docker] returns.
type dockerRunFunc func(flags ...string) node.Exec

// checkGPURequests checks that each way to request GPUs from Docker gives a nested container exactly the requested
// GPUs, and that a request for a GPU outside the pod's allocation fails.
func checkGPURequests(t *testing.T, client node.Exec, dockerRun dockerRunFunc, podGPUs []inventory.GPU, latestDocker bool) {
	t.Helper()
	firstGPU := podGPUs[0]
	lastGPU := podGPUs[len(podGPUs)-1]
	wantByFlag := map[string][]inventory.GPU{
		"--gpus=all":                    podGPUs,
		"--gpus=1":                      {firstGPU},
		"--gpus=device=0":               {firstGPU},
		"--gpus=device=" + lastGPU.UUID: {lastGPU},
	}
	if latestDocker {
		wantByFlag["--device=nvidia.com/gpu=all"] = podGPUs
	}
	for flag, want := range wantByFlag {
		assert.Equal(t, SMIListing(UUIDs(want...)...), node.Must(t, dockerRun(flag), "nvidia-smi", "-L"), flag)
	}

	const countVisibleDevices = `docker run --rm --network=none --gpus "\"device=$NVIDIA_VISIBLE_DEVICES\"" ` +
		`nested sh -c 'nvidia-smi -L | busybox wc -l'`
	assert.Equal(t, fmt.Sprintln(len(podGPUs)), node.Must(t, client, "sh", "-c", countVisibleDevices))

	// Docker's rules for other devices must stay unchanged. No driver uses major 389.
	allowed := []inventory.DeviceNode{
		{Path: "/dev/null", Major: 1, Minor: 3},
		{Path: "/dev/tty", Major: 5},
		{Path: "by a rule", Major: 389},
	}
	denied := []inventory.DeviceNode{
		{Path: "/dev/kmsg", Major: 1, Minor: 11},
		{Path: "for reading", Major: 389, Minor: 1},
	}
	withOneGPU := dockerRun("--gpus=device="+lastGPU.UUID, "--device-cgroup-rule=c 389:0 rw", "--device-cgroup-rule=c 389:* r")
	wantOpened := Paths(append(Nodes(lastGPU), allowed...))
	assert.Equal(t, wantOpened, Opened(t, withOneGPU, slices.Concat(FencedNodes(), allowed, denied)))

	// dockerd sets NVIDIA_VISIBLE_DEVICES if it implements --gpus with the prestart hook, but not if it uses CDI.
	visibleDevices := node.Must(t, dockerRun("--gpus=all"), "sh", "-c", "echo -n $NVIDIA_VISIBLE_DEVICES")
	usesCDI := visibleDevices == ""
	assert.Equal(t, latestDocker, usesCDI, "only the latest Docker implements --gpus with CDI")

	unallocated := slices.IndexFunc(node.GPUs, func(gpu inventory.GPU) bool { return !slices.Contains(podGPUs, gpu) })
	withUnallocatedGPU := dockerRun("--gpus=device=" + node.GPUs[unallocated].UUID)
	_, err := withUnallocatedGPU(t.Context(), "nvidia-smi", "-L")
	require.ErrorContains(t, err, "is not among this pod's GPUs, which are: 0 ("+firstGPU.UUID+")")
	assert.ErrorContains(t, err, lastGPU.UUID)
}

// checkDetachedContainer checks that a nested container that Docker allows to use all devices can open only the pod's
// GPUs. It leaves the container running, so that the deletion of the pod has to clean it up.
func checkDetachedContainer(t *testing.T, env Environment, client node.Exec, dockerRun dockerRunFunc, podGPUs []inventory.GPU) {
	t.Helper()
	// This rule gives the same device access as --privileged. --privileged itself cannot be used: it also requests
	// every capability, and the test machine may lack some.
	detached := dockerRun("--detach", "--name=stays", "--gpus=all", "--device-cgroup-rule=a *:* rwm")
	node.Must(t, detached, "workload", "pause")
	if env.WhileRunning != nil {
		env.WhileRunning(t)
	}

	dockerExec := func(ctx context.Context, command ...string) (string, error) {
		return client(ctx, append([]string{"docker", "exec", "stays"}, command...)...)
	}
	assert.Equal(t, Paths(Nodes(podGPUs...)), Opened(t, dockerExec, FencedNodes()))
}

// checkMemoryLimits checks that a nested container can have its own memory limit, and that the limit of the daemon's
// container applies to a nested container that has none.
func checkMemoryLimits(t *testing.T, dockerRun dockerRunFunc, podUID string) {
	t.Helper()
	const readLimit = "cd /sys/fs/cgroup; busybox cat memory.max 2>/dev/null || busybox cat memory/memory.limit_in_bytes"
	assert.Equal(t, "67108864\n", node.Must(t, dockerRun("--memory=64m", "--gpus=all"), "sh", "-c", readLimit))

	withoutLimit := dockerRun()
	_, err := withoutLimit(t.Context(), "workload", "hog")
	require.Error(t, err, "a nested container without its own limit allocated twice the pod's memory limit")

	// The OOM killer may kill the daemon too, so the client's error does not show why the container failed. Check the
	// pod's peak memory usage instead.
	assert.InEpsilon(t, daemonMemoryLimit, peakMemoryUsage(t, podUID), 0.25, "the pod's peak memory usage")
}

// peakMemoryUsage returns the highest memory usage that the pod's cgroup has recorded, in bytes.
func peakMemoryUsage(t *testing.T, podUID string) int {
	t.Helper()
	dirs := podCgroups(podUID)
	peakFile := dirs[0] + "/memory.peak"
	if !cgroup.Unified() {
		i := slices.IndexFunc(dirs, func(dir string) bool { return strings.Contains(dir, "/memory/") })
		peakFile = dirs[i] + "/memory.max_usage_in_bytes"
	}

	content, err := os.ReadFile(peakFile)
	require.NoError(t, err)
	peak, err := strconv.Atoi(strings.TrimSpace(string(content)))
	require.NoError(t, err)
	return peak
}

// podCgroups lists the pod's cgroups in all hierarchies, parents first.
func podCgroups(uid string) (dirs []string) {
	_ = filepath.WalkDir(cgroup.Mountpoint, func(path string, entry fs.DirEntry, err error) error {
		// The systemd cgroup driver replaces the dashes in the UID with underscores.
		belongsToPod := strings.Contains(strings.ReplaceAll(path, "_", "-"), "pod"+uid)
		if err == nil && entry.IsDir() && belongsToPod {
			dirs = append(dirs, path)
		}
		return nil
	})
	return dirs
}

// requireNoCgroups waits until the cgroups of a deleted pod are removed. It also checks that the pod's Docker daemon
// left no cgroup at the root of the hierarchy.
func requireNoCgroups(t *testing.T, podUID string, hasKubelet bool) {
	t.Helper()
	// Kubelet removes the pod-level cgroup, so that cgroup may remain on a node without a kubelet.
	maxRemaining := 1
	if hasKubelet {
		maxRemaining = 0
	}
	require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "the pod's cgroups to be removed", func() error {
		if remaining := podCgroups(podUID); len(remaining) > maxRemaining {
			return errors.New(strings.Join(remaining, "\n"))
		}
		return nil
	}))
	assert.NoDirExists(t, cgroup.Mountpoint+"/docker")
	assert.NoDirExists(t, cgroup.Mountpoint+"/memory/docker")
}
