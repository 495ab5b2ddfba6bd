package notice

import (
	"context"
	"time"

	"github.com/gpuguard/gpuguard/internal/api/v1"
)

const shimTimeout = 5 * time.Second

// Broadcast has every shim read the board. It returns how many containers were signalled.
func Broadcast(ctx context.Context, socketDir string) (int, error) {
	ctx, cancel := context.WithTimeout(ctx, shimTimeout)
	defer cancel()
	replies, err := api.CallShims(ctx, socketDir, func(shim api.ShimService) (*api.ReadNoticesResponse, error) {
		return shim.ReadNotices(ctx, &api.ReadNoticesRequest{})
	})
	signalled := 0
	for _, reply := range replies {
		signalled += int(reply.GetSignalled())
	}
	return signalled, err
}
