package shim

import (
	"context"
	"errors"
	"time"

	"github.com/containerd/ttrpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/gpuguard/gpuguard/hooks/checkpoint"
	"github.com/gpuguard/gpuguard/internal/api/v1"
	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/internal/workload"
	"github.com/gpuguard/gpuguard/nvidia/allocation"
	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

const (
	podDevicesTimeout = 5 * time.Second
	// scanTimeout is much shorter than kubelet's timeout for creating a sandbox.
	scanTimeout = 30 * time.Second
)

// requestGPUScan makes the agent update its NVML scan report, and waits for the result.
func requestGPUScan(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, scanTimeout)
	defer cancel()

	_, err := callAgent(ctx, api.AgentService.ScanGPUs, &api.ScanGPUsRequest{})
	code := status.Code(err)
	timedOut := code == codes.DeadlineExceeded || errors.Is(err, context.DeadlineExceeded)
	if code == codes.Unavailable || timedOut {
		return nvmlUnavailableError{err}
	}
	return err
}

// nvmlUnavailableError matches [inventory.ErrNVMLUnavailable], and keeps the text of the original error.
type nvmlUnavailableError struct{ error }

func (nvmlUnavailableError) Is(target error) bool { return target == inventory.ErrNVMLUnavailable }

// queryPodDevices gets a pod's allocations from kubelet's PodResources service, through the agent.
func queryPodDevices(ctx context.Context, pod workload.Pod) ([]allocation.Allocation, error) {
	ctx, cancel := context.WithTimeout(ctx, podDevicesTimeout)
	defer cancel()

	reply, err := callAgent(ctx, api.AgentService.PodDevices, api.NewPod(pod))
	var allocations []allocation.Allocation
	for _, a := range reply.GetAllocations() {
		allocations = append(allocations, allocation.Allocation{
			Container: a.GetContainer(),
			Resource:  a.GetResource(),
			IDs:       a.GetIds(),
		})
	}
	return allocations, err
}

// agentClient implements [checkpoint.Agent] with calls to the agent's socket.
type agentClient struct{}

// deletions converts the wire values. Any other value gives the zero value, which means unknown.
var deletions = map[api.PodStoppingResponse_Deletion]checkpoint.Deletion{
	api.PodStoppingResponse_DELETION_REQUESTED:     checkpoint.DeletionRequested,
	api.PodStoppingResponse_DELETION_NOT_REQUESTED: checkpoint.DeletionNotRequested,
}

func (agentClient) PodStopping(ctx context.Context, pod workload.Pod) (checkpoint.PodStopInfo, error) {
	reply, err := callAgent(ctx, api.AgentService.PodStopping, api.NewPod(pod))
	return checkpoint.PodStopInfo{
		Deletion:      deletions[reply.GetDeletion()],
		Cause:         journal.Cause(reply.GetCause()),
		Detail:        journal.Detail(reply.GetDetail()),
		Statement:     reply.GetStatement(),
		Delayed:       reply.GetDelayed(),
		Probed:        reply.GetProbed(),
		Restarting:    reply.GetRestarting(),
		StorageLimits: reply.GetStorageLimits(),
	}, err
}

func (agentClient) PodDiskUsage(ctx context.Context, pod workload.Pod) (checkpoint.PodUsage, error) {
	reply, err := callAgent(ctx, api.AgentService.PodWrites, api.NewPod(pod))
	return checkpoint.PodUsage{Bytes: reply.GetBytes(), Complete: !reply.GetPartial(), ExceededLimit: reply.GetExceededLimit()}, err
}

func (agentClient) MarkPodInterrupted(ctx context.Context, pod workload.Pod, interruption checkpoint.Interruption) error {
	request := &api.PodInterruptedRequest{
		Pod:            api.NewPod(pod),
		Message:        interruption.Message,
		WithoutNotice:  !interruption.ByNotice,
		Detail:         string(interruption.Detail),
		StandingSource: interruption.StandingSource,
	}
	_, err := callAgent(ctx, api.AgentService.PodInterrupted, request)
	return err
}

// callAgent connects to the agent and makes one call.
func callAgent[Request, Reply any](
	ctx context.Context,
	method func(api.AgentService, context.Context, Request) (Reply, error),
	request Request,
) (Reply, error) {
	return api.Call(ctx, paths.AgentSocket, func(client *ttrpc.Client) (Reply, error) {
		return method(api.NewAgentClient(client), ctx, request)
	})
}
