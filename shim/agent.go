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
	// scanTimeout is well within the time that kubelet gives a sandbox.
	scanTimeout = 30 * time.Second
)

func requestGPUScan(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, scanTimeout)
	defer cancel()
	_, err := callAgent(ctx, api.AgentService.ScanGPUs, &api.ScanGPUsRequest{})
	if code := status.Code(err); code == codes.Unavailable || code == codes.DeadlineExceeded || errors.Is(err, context.DeadlineExceeded) {
		return nvmlUnavailableError{err}
	}
	return err
}

// nvmlUnavailableError is a [scan.ErrNVMLUnavailable] in the agent's own words.
type nvmlUnavailableError struct{ error }

func (nvmlUnavailableError) Is(target error) bool { return target == inventory.ErrNVMLUnavailable }

func queryPodDevices(ctx context.Context, pod workload.Pod) ([]allocation.Allocation, error) {
	ctx, cancel := context.WithTimeout(ctx, podDevicesTimeout)
	defer cancel()
	reply, err := callAgent(ctx, api.AgentService.PodDevices, api.NewPod(pod))
	var allocations []allocation.Allocation
	for _, a := range reply.GetAllocations() {
		allocations = append(allocations, allocation.Allocation{Container: a.GetContainer(), Resource: a.GetResource(), IDs: a.GetIds()})
	}
	return allocations, err
}

// agentClient is the stop sequence's [checkpoint.Agent].
type agentClient struct{}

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
		StorageLimits: reply.GetStorageLimits(),
	}, err
}

func (agentClient) PodDiskUsage(ctx context.Context, pod workload.Pod) (checkpoint.PodUsage, error) {
	reply, err := callAgent(ctx, api.AgentService.PodWrites, api.NewPod(pod))
	return checkpoint.PodUsage{Bytes: reply.GetBytes(), Partial: reply.GetPartial()}, err
}

func (agentClient) MarkPodInterrupted(ctx context.Context, pod workload.Pod, message string) error {
	_, err := callAgent(ctx, api.AgentService.PodInterrupted, &api.PodInterruptedRequest{Pod: api.NewPod(pod), Message: message})
	return err
}

func callAgent[Request, Reply any](ctx context.Context, method func(api.AgentService, context.Context, Request) (Reply, error), request Request) (Reply, error) {
	return api.Call(ctx, paths.AgentSocket, func(client *ttrpc.Client) (Reply, error) { return method(api.NewAgentClient(client), ctx, request) })
}
