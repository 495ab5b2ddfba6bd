package agent

import (
	"context"
	"slices"
	"time"

	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/storage/api"
)

const (
	gateTimeout = 2 * time.Second
	// maxPullIdleSeconds is how long after its last write a pull still explains a drop in free space.
	maxPullIdleSeconds = 5
)

// sizedPullIsWriting asks the gate whether a pull is writing that is known to fit above kubelet's thresholds.
func sizedPullIsWriting(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, gateTimeout)
	defer cancel()
	status, err := api.BudgetMethod.Call(ctx, paths.GateSocket, struct{}{})
	return err == nil && hasSizedPullThatFits(status)
}

func hasSizedPullThatFits(status api.Status) bool {
	isWriting := func(pull api.Pull) bool {
		return pull.Download+pull.Unpack > 0 && pull.IdleSeconds < maxPullIdleSeconds
	}
	// In audit mode, the gate also admits a pull that does not fit.
	overflows := func(f api.Filesystem) bool { return f.Bytes.Free-f.Bytes.Reserved < f.Bytes.Threshold }
	return slices.ContainsFunc(status.Pulls, isWriting) && !slices.ContainsFunc(status.Filesystems, overflows)
}
