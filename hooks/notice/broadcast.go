package notice

import (
	"context"
	"errors"
	"time"

	"github.com/containerd/ttrpc"

	"github.com/gpuguard/gpuguard/internal/api/v1"
)

const shimTimeout = 5 * time.Second

// Broadcast has every shim read the board. It returns how many containers were signalled.
func Broadcast(ctx context.Context, socketDir string) (int, error) {
	ctx, cancel := context.WithTimeout(ctx, shimTimeout)
	defer cancel()
	// A fault here is CallShims' too.
	sockets, _ := api.ShimSockets(socketDir)
	replies, err := api.CallShims(ctx, socketDir, func(shim api.ShimService) (*api.ReadNoticesResponse, error) {
		return shim.ReadNotices(ctx, &api.ReadNoticesRequest{Shims: uint32(len(sockets))})
	})
	signalled := 0
	for _, reply := range replies {
		signalled += int(reply.GetSignalled())
	}
	return signalled, err
}

// WaitForWorkloads returns once no pod needs more of a shutdown's time, or ctx ends.
func WaitForWorkloads(ctx context.Context, socketDir string) error {
	_, err := api.CallShims(ctx, socketDir, func(shim api.ShimService) (*api.AwaitJobsResponse, error) {
		reply, err := shim.AwaitJobs(ctx, &api.AwaitJobsRequest{})
		// The shim has gone, and its pod with it.
		if errors.Is(err, ttrpc.ErrClosed) {
			return reply, nil
		}
		return reply, err
	})
	return err
}
