package api

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"sync"
	"syscall"

	"github.com/containerd/ttrpc"
)

// CallShims calls every shim that has a socket in the directory, all at once so
// that a stuck one delays no other. The reply of one that failed is the zero value.
func CallShims[T any](ctx context.Context, socketDir string, call func(ShimService) (T, error)) ([]T, error) {
	sockets, err := filepath.Glob(filepath.Join(socketDir, "*.sock"))
	if err != nil {
		return nil, err
	}
	var (
		calls   sync.WaitGroup
		replies = make([]T, len(sockets))
		faults  = make([]error, len(sockets))
	)
	for i, socket := range sockets {
		calls.Go(func() {
			reply, err := Call(ctx, socket, func(client *ttrpc.Client) (T, error) { return call(NewShimClient(client)) })
			// The shim may have gone, and its pod with it.
			if err != nil && !errors.Is(err, syscall.ECONNREFUSED) && !errors.Is(err, fs.ErrNotExist) {
				faults[i] = fmt.Errorf("tell the shim at %s: %w", socket, err)
			}
			replies[i] = reply
		})
	}
	calls.Wait()
	return replies, errors.Join(faults...)
}
