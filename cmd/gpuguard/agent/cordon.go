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

// noticePollInterval is how often the agent checks whether a notice has become imminent or has expired.
// It is also the interval between retries of a failed cordon update.
const noticePollInterval = 5 * time.Second

// reconcileCordon keeps the node cordoned while a notice is imminent, so that the replacement
// for an interrupted pod is scheduled on another node. It runs until ctx ends.
func (a *agent) reconcileCordon(ctx context.Context) {
	changed := watchDir(ctx, paths.Notices)
	var (
		// lastSent is the cordon state that was last sent to the API server.
		lastSent bool
		// synced is true if the API server accepted lastSent. It starts as false, so that the first
		// iteration always calls the API server and removes a cordon from before a reboot.
		synced bool
		// failing keeps a series of failures from being logged more than once.
		failing bool
	)
	for {
		wanted := a.shouldCordon(ctx)
		if !synced || lastSent != wanted {
			err := a.setCordon(ctx, wanted)
			lastSent = wanted
			synced = err == nil
			// Missing credentials are worth a warning only when the node needs a cordon.
			harmless := !wanted && errors.Is(err, kubelet.ErrNoKubeconfig)
			if err != nil && !failing && !harmless {
				log.G(ctx).WithError(err).Warn("cannot cordon or uncordon the node; retrying")
			}
			failing = err != nil
		}

		select {
		case <-ctx.Done():
			return
		case <-changed:
			failing = false
		case <-time.After(noticePollInterval):
		}
	}
}

// shouldCordon reports whether a notice is imminent and Checkpoint is in enforce mode.
//
// A shutdown does not count. The node becomes NotReady anyway, and lifting the cordon after the
// next boot would also lift a cordon that an operator has asked for while the node was down.
func (a *agent) shouldCordon(ctx context.Context) bool {
	// The error is ignored because the shims log a notice that cannot be read.
	notices, _ := notice.Store(paths.Notices).List()
	imminent := slices.ContainsFunc(notices, func(n notice.Notice) bool { return n.Imminent(time.Now()) && !n.IsShutdown() })
	return imminent && a.config.Current(ctx).Checkpoint.Mode == config.Enforce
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
