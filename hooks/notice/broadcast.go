package notice

import (
	"context"
	"errors"
	"time"

	"github.com/containerd/ttrpc"

	"github.com/gpuguard/gpuguard/internal/api/v1"
)

// shimTimeout limits a whole broadcast, however many shims there are.
const shimTimeout = 5 * time.Second

// Broadcast asks every shim with a socket in socketDir to read the notice store
// again. It returns the number of containers that were signalled as a result.
func Broadcast(ctx context.Context, socketDir string) (int, error) {
	ctx, cancel := context.WithTimeout(ctx, shimTimeout)
	defer cancel()

	// CallShims lists the sockets too, and returns the same error.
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

// WaitForWorkloads blocks until no pod needs the node's shutdown to be delayed
// any longer, or until ctx is done.
func WaitForWorkloads(ctx context.Context, socketDir string) error {
	_, err := api.CallShims(ctx, socketDir, func(shim api.ShimService) (*api.AwaitJobsResponse, error) {
		reply, err := shim.AwaitJobs(ctx, &api.AwaitJobsRequest{})
		// The shim exited during the call, so its pod is gone too.
		if errors.Is(err, ttrpc.ErrClosed) {
			return reply, nil
		}
		return reply, err
	})
	return err
}
