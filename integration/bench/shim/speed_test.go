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

const usualNeighbours = 10

// runner runs containers that exit at once.
type runner struct {
	*node.Node

	deletions eventsapi.Events_SubscribeClient
}

func newRunner(b *testing.B) runner {
	b.Helper()
	n := suite.Node(b)
	bench.WriteDriverSpec(b)
	conn, err := containerd.Dial(node.ContainerdSocket)
	require.NoError(b, err)
	b.Cleanup(func() { require.NoError(b, conn.Close()) })
	deletions, err := eventsapi.NewEventsClient(conn).Subscribe(b.Context(), &eventsapi.SubscribeRequest{Filters: []string{`topic=="/tasks/delete"`}})
	require.NoError(b, err)
	return runner{n, deletions}
}

// startToExit times a created container from StartContainer until CRI says that it has exited.
func (r runner) startToExit(b *testing.B, id string) time.Duration {
	b.Helper()
	return bench.Timed(func() {
		_, err := r.Runtime.StartContainer(b.Context(), &cri.StartContainerRequest{ContainerId: id})
		require.NoError(b, err)
		// CRI deletes the task first. To poll all along would take a core from the shim.
		for deleted := ""; deleted != id; {
			event, err := r.deletions.Recv()
			require.NoError(b, err)
			var task events.TaskDelete
			require.NoError(b, event.GetEvent().UnmarshalTo(&task))
			deleted = task.GetContainerID()
		}
		for ; ; time.Sleep(200 * time.Microsecond) {
			reply, err := r.Runtime.ContainerStatus(b.Context(), &cri.ContainerStatusRequest{ContainerId: id})
			require.NoError(b, err)
			if reply.GetStatus().GetState() == cri.ContainerState_CONTAINER_EXITED {
				require.Zero(b, reply.GetStatus().GetExitCode())
				return
			}
		}
	})
}

// command fails if a container lacks the driver that it should have.
func (w workload) command() []string {
	if w.gpu {
		return []string{"test", "-e", "/usr/lib64/libcuda.so.1", "-a", "-c", node.GPUs[0].DevicePath()}
	}
	return []string{"true"}
}

// containers returns the timing of one container after another in a pod that runs already.
func (r runner) containers(b *testing.B, w workload, runtime node.Runtime, neighbours int) func() time.Duration {
	b.Helper()
	pod := w.pod(r.Node)
	w.record(b, r.Node, neighbours, pod)
	pod.Run(b, runtime)
	return func() time.Duration {
		w.record(b, r.Node, neighbours, pod)
		id := pod.Create(b, w.container(runtime, w.command()...))
		took := r.startToExit(b, id)
		_, err := r.Runtime.RemoveContainer(b.Context(), &cri.RemoveContainerRequest{ContainerId: id})
		require.NoError(b, err)
		return took
	}
}

// pods returns the timing of a pod from RunPodSandbox to its container's exit, which includes the shim's own start.
func (r runner) pods(b *testing.B, w workload, runtime node.Runtime) func() time.Duration {
	b.Helper()
	return func() time.Duration {
		pod := w.pod(r.Node)
		w.record(b, r.Node, usualNeighbours, pod)
		defer remove(b, pod)
		return bench.Timed(func() {
			require.NoError(b, pod.TryRun(b.Context(), runtime))
			r.startToExit(b, pod.Create(b, w.container(runtime, w.command()...)))
		})
	}
}

func BenchmarkContainer(b *testing.B) {
	r := newRunner(b)
	compare := func(name string, w workload, base node.Runtime, neighbours int) {
		b.Run(name, func(b *testing.B) {
			bench.Compare(b, r.containers(b, w, base, neighbours), r.containers(b, w, node.Guarded, neighbours))
		})
	}
	for _, w := range workloads {
		compare(w.name, w.workload, node.Stock, usualNeighbours)
	}
	compare("gpu-among-10x-pods", workload{gpu: true}, node.Stock, 10*usualNeighbours)
	node.ConfigureNVIDIARuntime(b, `nvidia-container-runtime = { mode = "cdi", runtimes = ["runc-without-limits"] }`)
	compare("gpu-against-nvidia-runtime", workload{gpu: true}, node.StockNVIDIA, usualNeighbours)
}

func BenchmarkPod(b *testing.B) {
	r := newRunner(b)
	compare := func(name string, w workload, base node.Runtime) {
		b.Run(name, func(b *testing.B) { bench.Compare(b, r.pods(b, w, base), r.pods(b, w, node.Guarded)) })
	}
	compare("plain", workload{}, node.Stock)
	compare("gpu", workload{gpu: true}, node.Stock)
	node.ConfigureNVIDIARuntime(b, `nvidia-container-runtime = { mode = "cdi", runtimes = ["runc-without-limits"] }`)
	compare("gpu-against-nvidia-runtime", workload{gpu: true}, node.StockNVIDIA)
}
