package shim

import (
	"context"
	"errors"
	"time"

	"github.com/containerd/log"
	"github.com/containerd/ttrpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/gpuguard/gpuguard/hooks/checkpoint"
	"github.com/gpuguard/gpuguard/internal/api/v1"
	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/internal/workload"
	"github.com/gpuguard/gpuguard/nvidia/grant"
	"github.com/gpuguard/gpuguard/nvidia/scan"
)

const (
	podDevicesTimeout = 5 * time.Second
	// scanTimeout is well within the time that kubelet gives a sandbox.
	scanTimeout = 30 * time.Second
)

func askForScan(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, scanTimeout)
	defer cancel()
	_, err := api.Call(ctx, paths.AgentSocket, func(client *ttrpc.Client) (*api.ScanGPUsResponse, error) {
		return api.NewAgentClient(client).ScanGPUs(ctx, &api.ScanGPUsRequest{})
	})
	if code := status.Code(err); code == codes.Unavailable || code == codes.DeadlineExceeded || errors.Is(err, context.DeadlineExceeded) {
		return unavailableError{err}
	}
	return err
}

// unavailableError is a [scan.ErrUnavailable] in the agent's own words.
type unavailableError struct{ error }

func (unavailableError) Is(target error) bool { return target == scan.ErrUnavailable }

func askPodDevices(ctx context.Context, pod workload.Pod) ([]grant.Allocation, error) {
	ctx, cancel := context.WithTimeout(ctx, podDevicesTimeout)
	defer cancel()
	reply, err := api.Call(ctx, paths.AgentSocket, func(client *ttrpc.Client) (*api.PodDevicesResponse, error) {
		return api.NewAgentClient(client).PodDevices(ctx, api.NewPod(pod))
	})
	var allocations []grant.Allocation
	for _, a := range reply.GetAllocations() {
		allocations = append(allocations, grant.Allocation{Container: a.GetContainer(), Resource: a.GetResource(), IDs: a.GetIds()})
	}
	return allocations, err
}

func reportStop(ctx context.Context, pod workload.Pod) checkpoint.Deletion {
	reply, err := api.Call(ctx, paths.AgentSocket, func(client *ttrpc.Client) (*api.PodStoppingResponse, error) {
		return api.NewAgentClient(client).PodStopping(ctx, api.NewPod(pod))
	})
	if err != nil {
		log.G(ctx).WithError(err).Debug("no word from the agent on the stop")
	}
	switch reply.GetDeletion() {
	case api.PodStoppingResponse_DELETION_REQUESTED:
		return checkpoint.DeletionRequested
	case api.PodStoppingResponse_DELETION_NOT_REQUESTED:
		return checkpoint.DeletionNotRequested
	default:
		return checkpoint.DeletionUnknown
	}
}
