package notice

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"sync"
	"syscall"
	"time"

	"github.com/containerd/ttrpc"

	"github.com/gpuguard/gpuguard/internal/api/v1"
)

const shimTimeout = 5 * time.Second

// Broadcast has every shim read the board, all at once so that a stuck one
// delays no other. It returns how many containers were signalled.
func Broadcast(ctx context.Context, socketDir string) (int, error) {
	sockets, err := filepath.Glob(filepath.Join(socketDir, "*.sock"))
	if err != nil {
		return 0, err
	}
	ctx, cancel := context.WithTimeout(ctx, shimTimeout)
	defer cancel()
	var (
		calls  sync.WaitGroup
		counts = make([]uint32, len(sockets))
		faults = make([]error, len(sockets))
	)
	for i, socket := range sockets {
		calls.Go(func() { counts[i], faults[i] = tell(ctx, socket) })
	}
	calls.Wait()
	signalled := 0
	for _, count := range counts {
		signalled += int(count)
	}
	return signalled, errors.Join(faults...)
}

func tell(ctx context.Context, socket string) (uint32, error) {
	reply, err := api.Call(ctx, socket, func(client *ttrpc.Client) (*api.ReadNoticesResponse, error) {
		return api.NewShimClient(client).ReadNotices(ctx, &api.ReadNoticesRequest{})
	})
	// The shim has gone, and its pod with it.
	if errors.Is(err, syscall.ECONNREFUSED) || errors.Is(err, fs.ErrNotExist) {
		return 0, nil
	}
	if err != nil {
		return 0, fmt.Errorf("tell the shim at %s: %w", socket, err)
	}
	return reply.GetSignalled(), nil
}
