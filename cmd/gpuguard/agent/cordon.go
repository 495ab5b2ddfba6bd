package agent

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/containerd/log"

	"github.com/gpuguard/gpuguard/hooks/notice"
	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/kubelet"
	"github.com/gpuguard/gpuguard/internal/paths"
)

// cordonPeriod paces retries, and the look at notices that draw near or lapse.
const cordonPeriod = 5 * time.Second

// reconcileCordon cordons the node for as long as a notice is imminent, so that an
// interrupted job's replacement is placed elsewhere.
func (a *agent) reconcileCordon(ctx context.Context) error {
	changed, err := watchDir(ctx, paths.Notices)
	if err != nil {
		return err
	}
	// The first round always asks, to lift a cordon from before a reboot.
	var inForce *bool
	failing := false
	for {
		// A shim logs a notice that cannot be read.
		notices, _ := notice.Store(paths.Notices).List()
		wanted := slices.ContainsFunc(notices, func(n notice.Notice) bool { return n.Imminent(time.Now()) }) &&
			a.config.Current(ctx).Checkpoint.Mode == config.Enforce
		if inForce == nil || *inForce != wanted {
			err := a.setCordon(ctx, wanted)
			if inForce = &wanted; err != nil {
				inForce = nil
			}
			if err != nil && !failing && (wanted || !errors.Is(err, kubelet.ErrNoKubeconfig)) {
				log.G(ctx).WithError(err).Warn("cannot bring the node's cordon up to date; trying on")
			}
			failing = err != nil
		}
		select {
		case <-ctx.Done():
			return nil
		case <-changed:
			failing = false
		case <-time.After(cordonPeriod):
		}
	}
}

func (a *agent) setCordon(ctx context.Context, cordon bool) error {
	client, err := a.kubeClient()
	if err != nil {
		return err
	}
	changed, err := client.SetCordon(ctx, cordon)
	if changed {
		log.G(ctx).WithField("cordoned", cordon).Info("changed the node's cordon")
	}
	return err
}
