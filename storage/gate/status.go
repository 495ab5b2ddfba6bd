package gate

import (
	"context"
	"fmt"
	"time"

	"github.com/gpuguard/gpuguard/storage/api"
	"github.com/gpuguard/gpuguard/storage/ledger"
	"github.com/gpuguard/gpuguard/storage/poduse"
)

// describePull must be called with pullTracker.mu held.
func describePull(p *pull) api.Pull {
	download, unpack := p.progress.Download, p.progress.Unpack
	pull := api.Pull{
		Image: p.image, Verifier: p.viaVerifier(), Started: p.started.UTC(),
		Download: download.Done + download.Left, Downloaded: download.Done, Unpack: unpack.Done + unpack.Left, Unpacked: unpack.Done,
		IdleSeconds: p.progress.LastObserved.Sub(p.progress.LastChange).Round(time.Second).Seconds(),
	}
	if len(p.need) == 0 {
		pull.Download, pull.Unpack = 0, 0
	}
	if p.pod.Name != "" {
		pull.Pod = &p.pod
	}
	if left, known := p.progress.TimeLeft(); known && !p.sizeUnknown() {
		pull.SecondsLeft = new(left.Round(time.Second).Seconds())
	}
	return pull
}

// Status measures the node.
func (a *Admission) Status(ctx context.Context) (api.Status, error) {
	return a.status(ctx, a.allPodUse)
}

// Budget is [Admission.Status] without the pods, whose files can take seconds to walk.
func (a *Admission) Budget(ctx context.Context) (api.Status, error) {
	return a.status(ctx, func(context.Context, *storageLayout) []poduse.Usage { return nil })
}

func (a *Admission) status(ctx context.Context, pods func(context.Context, *storageLayout) []poduse.Usage) (api.Status, error) {
	a.prepare(ctx)
	layout, err := a.readLayout(ctx, a.Config(ctx))
	if err != nil {
		return api.Status{}, fmt.Errorf("ask containerd: %w", err)
	}
	uses := pods(ctx, layout)
	status := api.Status{Mode: string(layout.config.Reserve.Mode), Thresholds: layout.nodeConfig.Source, Pulls: []api.Pull{}, Pods: []api.PodUsage{}}
	for _, use := range uses {
		status.Pods = append(status.Pods, api.PodUsage(use))
	}
	if status.Thresholds == "" {
		status.Thresholds = api.AssumedThresholds
	}
	budgets, filesystems, err := a.filesystems(ctx, layout)
	if err != nil {
		return api.Status{}, err
	}
	status.Filesystems = filesystems
	if use, found := poduse.Filling(uses, budgets[0].Usage); found {
		status.Filling = new(api.PodUsage(use))
	}
	a.tracker.locked(func() {
		for _, p := range a.tracker.running() {
			status.Pulls = append(status.Pulls, describePull(p))
		}
	})
	return status, nil
}

func (a *Admission) filesystems(ctx context.Context, layout *storageLayout) ([]ledger.Budget, []api.Filesystem, error) {
	need := a.ledger.Reserved()
	a.refresh(ctx, layout, need, unpackingTimeout)
	var unwritten ledger.Need
	a.tracker.locked(func() { unwritten = a.tracker.usage.Unwritten(need) })
	budgets, err := layout.Budgets()
	filesystems := make([]api.Filesystem, len(budgets))
	for i, b := range budgets {
		usage, reserved := b.Usage, unwritten.On(b.Usage.Device)
		filesystems[i] = api.Filesystem{Path: usage.Path, Bytes: api.Space{
			Capacity: usage.Capacity, Free: usage.Available, Reserved: reserved.Bytes, Threshold: b.Thresholds.Bytes.Value, ThresholdSource: b.Thresholds.Bytes.Source, Margin: b.Margin,
		}}
		if usage.Inodes > 0 {
			filesystems[i].Inodes = api.Space{Capacity: usage.Inodes, Free: usage.InodesFree, Reserved: reserved.Inodes, Threshold: b.Thresholds.Inodes.Value, ThresholdSource: b.Thresholds.Inodes.Source, Margin: b.InodeMargin()}
		}
	}
	return budgets, filesystems, err
}
