package api

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"runtime"
	"sync"
	"syscall"
	"time"

	"github.com/containerd/ttrpc"
)

// maxSlotTime is the longest time for which a call to one shim can delay the call to the next shim.
const maxSlotTime = 5 * time.Millisecond

// ShimSockets returns the paths of the shims' control sockets in a directory.
func ShimSockets(dir string) ([]string, error) {
	return filepath.Glob(filepath.Join(dir, "*.sock"))
}

// CallShims calls every shim that has a socket in the directory, and returns one reply for each
// socket. The reply is the zero value if the call failed.
//
// Only about one call for each CPU is started at a time, because a hundred Go processes that
// wake up together spend most of their time competing for the CPUs.
func CallShims[T any](ctx context.Context, socketDir string, call func(ShimService) (T, error)) ([]T, error) {
	sockets, err := ShimSockets(socketDir)
	if err != nil {
		return nil, err
	}

	var (
		calls   sync.WaitGroup
		replies = make([]T, len(sockets))
		errs    = make([]error, len(sockets))
		// slots is a semaphore that guards no data. A call holds a slot until the call
		// returns, or until maxSlotTime has passed.
		slots = make(chan struct{}, runtime.NumCPU()+1)
	)
	for i, socket := range sockets {
		slots <- struct{}{}
		releaseSlot := sync.OnceFunc(func() { <-slots })
		slotTimer := time.AfterFunc(maxSlotTime, releaseSlot)
		calls.Go(func() {
			defer releaseSlot()
			defer slotTimer.Stop()

			reply, err := Call(ctx, socket, func(client *ttrpc.Client) (T, error) {
				return call(NewShimClient(client))
			})
			// It is not an error if the shim has exited, because then its pod has ended too.
			shimExited := errors.Is(err, syscall.ECONNREFUSED) || errors.Is(err, fs.ErrNotExist)
			if err != nil && !shimExited {
				errs[i] = fmt.Errorf("call the shim at %s: %w", socket, err)
			}
			replies[i] = reply
		})
	}
	calls.Wait()
	return replies, errors.Join(errs...)
}
