package gate

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/containerd/log"

	"github.com/gpuguard/gpuguard/storage/imagestore"
	"github.com/gpuguard/gpuguard/storage/ledger"
)

const (
	// The interval between two measurements is four times the duration of the last measurement, or
	// four times the watchdog's poll interval if that is longer. It stays within these bounds.
	minProgressInterval = 20 * time.Millisecond
	maxProgressInterval = 5 * time.Second
	progressTimeout     = time.Minute
	// unpackingTimeout is how long an admission waits for a walk of snapshots, before it uses the last measurement.
	unpackingTimeout = 250 * time.Millisecond
	// documentsSize is more than a pull that adds nothing downloads, in manifests and configs.
	documentsSize = 8 << 20
)

// trackProgress asks containerd what each pull has written, and acts on that.
func (a *Admission) trackProgress(ctx context.Context) {
	for pause := time.Duration(0); a.tracker.wakeProgress.wait(ctx, pause); {
		var pulls []*pull
		a.tracker.locked(func() { pulls = a.tracker.running() })
		if pause = 0; len(pulls) == 0 {
			continue
		}
		start, layout := time.Now(), pulls[len(pulls)-1].layout
		progressCtx, cancel := context.WithTimeout(ctx, progressTimeout)
		a.refresh(progressCtx, layout, needOf(pulls), progressTimeout)
		pause = min(max(4*time.Since(start), 4*a.watchdogInterval(), minProgressInterval), maxProgressInterval)

		a.tracker.wakeImageGC.raise()
		a.cancelOverruns(progressCtx)
		a.cancelStalls(progressCtx, layout)
		a.expireVerifierPulls(progressCtx)
		cancel()
	}
}

// refresh brings the progress of the pulls in flight up to date.
func (a *Admission) refresh(ctx context.Context, layout *storageLayout, need ledger.Need, timeout time.Duration) {
	// A freeze after this moment must not make an old measurement look fresh.
	start := time.Now()
	usageByKey, err := a.measure(ctx, layout, need, timeout)
	if err != nil {
		log.G(ctx).WithError(err).Debug("cannot see how far the pulls are")
		return
	}
	var pulls []*pull
	a.tracker.locked(func() {
		pulls = a.tracker.where(func(p *pull) bool { return p.watched && covers(need, p.need) })
	})
	for _, p := range pulls {
		download, unpack := phases(usageByKey, p.need)
		if p.sizeUnknown() {
			// Whatever belongs to no other pull may be this one's.
			walking, cancel := context.WithTimeout(ctx, timeout)
			downloaded, unpacked, _ := layout.store.Unclaimed(walking, a.ledger.Reserved(), p.started)
			cancel()
			download.Done, unpack.Done = download.Done+downloaded, unpack.Done+unpacked
		}
		a.tracker.locked(func() {
			p.progress.Observe(download, unpack, start)
			p.peakWritten, p.writes = ledger.Union(p.peakWritten, usageByKey.Written(p.need)), p.writes || unpack.Done > 0 || download.Done > documentsSize
		})
	}
}

func covers(need, part ledger.Need) bool {
	for key := range part {
		if _, found := need[key]; !found {
			return false
		}
	}
	return true
}

// measure returns how much of a need has been written, and keeps that for the pulls in flight.
func (a *Admission) measure(ctx context.Context, layout *storageLayout, need ledger.Need, timeout time.Duration) (imagestore.UsageByKey, error) {
	var (
		usageByKey imagestore.UsageByKey
		since      = map[ledger.Key]time.Time{}
		open       []ledger.Key
	)
	a.tracker.locked(func() {
		usageByKey = a.tracker.usageOf(need)
		for key, layerUsage := range usageByKey {
			if !layerUsage.Complete {
				open = append(open, key)
			}
		}
		// The earliest pull of a layer comes last.
		for _, p := range slices.Backward(a.tracker.admitted()) {
			maps.Copy(since, p.snapshotsSince())
		}
	})
	maps.DeleteFunc(since, func(key ledger.Key, _ time.Time) bool {
		layerUsage, asked := usageByKey[key]
		return !asked || layerUsage.Complete
	})
	if len(open) == 0 {
		return usageByKey, nil
	}
	// The walk comes first: a snapshot that is committed meanwhile is then found whole.
	walking, cancel := context.WithTimeout(ctx, timeout)
	unpacking, walkErr := layout.store.Unpacking(walking, since)
	cancel()
	stored, err := layout.store.Stored(ctx, open)
	if err != nil {
		return nil, err
	}
	for _, key := range open {
		if layerUsage, walked := unpacking[key]; !key.Snapshot || stored[key].Complete {
			usageByKey[key] = stored[key]
		} else if walked || walkErr == nil {
			usageByKey[key] = layerUsage
		}
	}
	a.tracker.locked(func() {
		maps.Copy(a.tracker.usage, usageByKey)
		a.tracker.forget()
	})
	return usageByKey, nil
}
