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
	sweepPeriod = 45 * time.Second
	// youngSocket spares one that is bound and does not listen yet, which looks dead.
	youngSocket = 5 * time.Second
)

// sweepSocketsPeriodically removes the sockets of killed shims. Their "delete" does so too,
// but containerd may die before it has run that, or remove the bundle first.
func sweepSocketsPeriodically(ctx context.Context) {
	wait.UntilWithContext(ctx, func(ctx context.Context) { removeDeadSockets(ctx, paths.ShimSockets) }, sweepPeriod)
}

func removeDeadSockets(ctx context.Context, dir string) {
	sockets, _ := api.ShimSockets(dir)
	for _, path := range sockets {
		if info, err := os.Stat(path); err == nil && time.Since(info.ModTime()) > youngSocket {
			socket.RemoveIfDead(ctx, path)
		}
	}
}
