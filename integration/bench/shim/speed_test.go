package shim

import (
	"testing"
	"time"

	"github.com/containerd/containerd/api/events"
	eventsapi "github.com/containerd/containerd/api/services/events/v1"
	"github.com/stretchr/testify/require"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuguard/gpuguard/integration/bench"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/containerd"
)

const (
	// defaultOtherPods is the number of other pods in kubelet's device checkpoint in most of the benchmarks.
	defaultOtherPods   = 10
	statusPollInterval = 200 * time.Microsecond

	nvidiaRuntimeConfig = `nvidia-container-runtime = { mode = "cdi", runtimes = ["runc-without-limits"] }`
)

// runner runs containers that exit immediately.
type runner struct {
	*node.Node

	// taskDeletions is the stream of containerd's TaskDelete events.
	taskDeletions eventsapi.Events_SubscribeClient
}

func newRunner(b *testing.B) runner {
	b.Helper()
	n := suite.Node(b)
	bench.WriteDriverSpec(b)
	conn, err := containerd.Dial(node.ContainerdSocket)
	require.NoError(b, err)
	b.Cleanup(func() { require.NoError(b, conn.Close()) })

	request := &eventsapi.SubscribeRequest{Filters: []string{`topic=="/tasks/delete"`}}
	taskDeletions, err := eventsapi.NewEventsClient(conn).Subscribe(b.Context(), request)
	require.NoError(b, err)
	return runner{Node: n, taskDeletions: taskDeletions}
}

// startToExit starts a created container, and returns the time until CRI reports that it has exited.
func (r runner) startToExit(b *testing.B, id string) time.Duration {
	b.Helper()
	return bench.Timed(func() {
		_, err := r.Runtime.StartContainer(b.Context(), &cri.StartContainerRequest{ContainerId: id})
		require.NoError(b, err)

		// CRI deletes the task before it reports the exit. Wait for that event first, because polling
		// from the start would take a core away from the shim.
		for {
			event, err := r.taskDeletions.Recv()
			require.NoError(b, err)
			var task events.TaskDelete
			require.NoError(b, event.GetEvent().UnmarshalTo(&task))
			if task.GetContainerID() == id {
				break
			}
		}

		for {
			reply, err := r.Runtime.ContainerStatus(b.Context(), &cri.ContainerStatusRequest{ContainerId: id})
			require.NoError(b, err)
			if reply.GetStatus().GetState() == cri.ContainerState_CONTAINER_EXITED {
				require.Zero(b, reply.GetStatus().GetExitCode())
				return
			}
			time.Sleep(statusPollInterval)
		}
	})
}

// command returns a command that exits immediately. For a workload with a GPU, the command fails if the
// container lacks the driver's library or the GPU's device node.
func (w workload) command() []string {
	if w.gpu {
		return []string{"test", "-e", "/usr/lib64/libcuda.so.1", "-a", "-c", node.GPUs[0].DevicePath()}
	}
	return []string{"true"}
}

// containerSampler starts a pod, and returns a function that times one new container in that pod on each call.
func (r runner) containerSampler(b *testing.B, w workload, runtime node.Runtime, otherPods int) func() time.Duration {
	b.Helper()
	pod := w.newPod(r.Node)
	w.writeDeviceCheckpoint(b, r.Node, otherPods, pod)
	pod.Run(b, runtime)
	return func() time.Duration {
		w.writeDeviceCheckpoint(b, r.Node, otherPods, pod)
		id := pod.Create(b, w.container(runtime, w.command()...))
		elapsed := r.startToExit(b, id)
		_, err := r.Runtime.RemoveContainer(b.Context(), &cri.RemoveContainerRequest{ContainerId: id})
		require.NoError(b, err)
		return elapsed
	}
}

// podSampler returns a function that times one new pod on each call, from RunPodSandbox until the pod's
// container exits. That time includes the start of the shim itself.
func (r runner) podSampler(b *testing.B, w workload, runtime node.Runtime) func() time.Duration {
	b.Helper()
	return func() time.Duration {
		pod := w.newPod(r.Node)
		w.writeDeviceCheckpoint(b, r.Node, defaultOtherPods, pod)
		defer removePod(b, pod)
		return bench.Timed(func() {
			require.NoError(b, pod.TryRun(b.Context(), runtime))
			id := pod.Create(b, w.container(runtime, w.command()...))
			r.startToExit(b, id)
		})
	}
}

// BenchmarkContainer compares gpuguard with other runtimes for one container in a pod that is already running.
func BenchmarkContainer(b *testing.B) {
	r := newRunner(b)
	compare := func(name string, w workload, baselineRuntime node.Runtime, otherPods int) {
		b.Run(name, func(b *testing.B) {
			baseline := r.containerSampler(b, w, baselineRuntime, otherPods)
			guarded := r.containerSampler(b, w, node.Guarded, otherPods)
			bench.Compare(b, baseline, guarded)
		})
	}
	for _, w := range workloads {
		compare(w.name, w.workload, node.Stock, defaultOtherPods)
	}
	compare("gpu-among-10x-pods", workload{gpu: true}, node.Stock, 10*defaultOtherPods)
	node.ConfigureNVIDIARuntime(b, nvidiaRuntimeConfig)
	compare("gpu-against-nvidia-runtime", workload{gpu: true}, node.StockNVIDIA, defaultOtherPods)
}

// BenchmarkPod compares gpuguard with other runtimes for a new pod with one container.
func BenchmarkPod(b *testing.B) {
	r := newRunner(b)
	compare := func(name string, w workload, baselineRuntime node.Runtime) {
		b.Run(name, func(b *testing.B) {
			bench.Compare(b, r.podSampler(b, w, baselineRuntime), r.podSampler(b, w, node.Guarded))
		})
	}
	compare("plain", workload{}, node.Stock)
	compare("gpu", workload{gpu: true}, node.Stock)
	node.ConfigureNVIDIARuntime(b, nvidiaRuntimeConfig)
	compare("gpu-against-nvidia-runtime", workload{gpu: true}, node.StockNVIDIA)
}
