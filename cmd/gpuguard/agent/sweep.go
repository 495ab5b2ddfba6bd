package agent

import (
	"context"
	"os"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/gpuguard/gpuguard/internal/api/v1"
	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/internal/socket"
)

const (
	sweepInterval = 45 * time.Second
	// minSocketAge protects a new socket from removal. Between bind(2) and listen(2), a socket
	// refuses connections just as the socket of a dead shim does.
	minSocketAge = 5 * time.Second
)

// sweepSocketsPeriodically removes the sockets of shims that were killed. The shim's "delete" command
// also removes its socket, but containerd may die before it runs that command, or remove the bundle first.
func sweepSocketsPeriodically(ctx context.Context) {
	wait.UntilWithContext(ctx, func(ctx context.Context) { removeDeadSockets(ctx, paths.ShimSockets) }, sweepInterval)
}

func removeDeadSockets(ctx context.Context, dir string) {
	sockets, _ := api.ShimSockets(dir)
	for _, path := range sockets {
		info, err := os.Stat(path)
		if err != nil {
			continue
		}
		if time.Since(info.ModTime()) > minSocketAge {
			socket.RemoveIfDead(ctx, path)
		}
	}
}
