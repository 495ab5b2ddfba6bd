package agent

import (
	"context"
	"errors"
	"slices"
	"sync"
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

// cordonState is what the agent has last told the API server about the cordon. The zero value
// makes the first update call the API server, which removes a cordon from before a reboot.
type cordonState struct {
	// mu guards the fields below. It is held during the calls to the API server, so that an
	// update for a notice cannot overtake the update for the end of that notice.
	mu sync.Mutex
	// cordoned is the state that was last sent, and accepted is true if the API server has accepted it.
	cordoned, accepted bool
	// failureLogged keeps a series of failures from being logged more than once.
	failureLogged bool
}

// reconcileCordon keeps the node cordoned while a notice is active, so that the replacement
// for an interrupted pod is scheduled on another node. It runs until ctx ends.
func (a *agent) reconcileCordon(ctx context.Context) {
	changed := watchDir(ctx, paths.Notices)
	for {
		a.updateCordon(ctx)
		select {
		case <-ctx.Done():
			return
		case <-changed:
		case <-time.After(noticePollInterval):
		}
	}
}

// updateCordon cordons or uncordons the node, unless the API server has already accepted the wanted state.
func (a *agent) updateCordon(ctx context.Context) {
	state := &a.cordon
	state.mu.Lock()
	defer state.mu.Unlock()
	wanted := a.shouldCordon(ctx)
	if state.accepted && state.cordoned == wanted {
		return
	}
	err := a.setCordon(ctx, wanted)
	state.cordoned, state.accepted = wanted, err == nil

	// Missing credentials are worth a warning only when the node needs a cordon.
	failed := err != nil && (wanted || !errors.Is(err, kubelet.ErrNoKubeconfig))
	if failed && !state.failureLogged {
		log.G(ctx).WithError(err).Warn("cannot cordon or uncordon the node; retrying")
	}
	state.failureLogged = failed
}

// shouldCordon reports whether a notice is active and Checkpoint is in enforce mode.
//
// A shutdown does not count. The node becomes NotReady anyway, and lifting the cordon after the
// next boot would also lift a cordon that an operator has asked for while the node was down.
func (a *agent) shouldCordon(ctx context.Context) bool {
	active := slices.ContainsFunc(a.drainer.ActiveNotices(), func(n notice.Notice) bool { return !n.IsShutdown() })
	return active && a.config.Current(ctx).Checkpoint.Mode == config.Enforce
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
