package gate

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/gpuguard/gpuguard/internal/clock"
	"github.com/gpuguard/gpuguard/internal/containerd"
	"github.com/gpuguard/gpuguard/storage/imagestore"
	"github.com/gpuguard/gpuguard/storage/ledger"
)

const (
	// cleanUpTimeout bounds the wait for containerd to remove what a cancelled pull wrote.
	cleanUpTimeout = 5 * time.Second
	// freeingTimeout bounds the wait for the filesystem to free that space.
	freeingTimeout = 15 * time.Second
	// restartTimeout is how long containerd may take to come back.
	restartTimeout = 2 * time.Minute
)

// awaitCleanUp waits until containerd has removed a cancelled pull's files, which it does after the call has ended.
func (a *Admission) awaitCleanUp(ctx context.Context, p *pull) {
	ctx, cancel := context.WithTimeout(ctx, cleanUpTimeout)
	defer cancel()
	for ctx.Err() == nil {
		// The look comes first: what containerd drops during a collection is left for the next.
		unfinished := a.anyUnfinished(ctx, p, a.tracker.unshared(p.need))
		if p.layout.store.CollectGarbage(ctx) != nil || !unfinished {
			return
		}
		clock.Sleep(ctx, 20*time.Millisecond)
	}
}

// anyUnfinished reports whether containerd still holds a download or an unpacking of a pull that has ended.
func (a *Admission) anyUnfinished(ctx context.Context, p *pull, need ledger.Need) bool {
	since := p.snapshotsSince()
	maps.DeleteFunc(since, func(key ledger.Key, _ time.Time) bool { _, own := need[key]; return !own })
	unpacking, _ := p.layout.store.Unpacking(ctx, since)
	stored, _ := p.layout.store.Stored(ctx, slices.Collect(maps.Keys(need)))
	return len(unpacking) > 0 || slices.ContainsFunc(slices.Collect(maps.Values(stored)), func(l imagestore.Usage) bool { return l.Bytes > 0 && !l.Complete })
}

// admitOnceFreed repeats a refused admission while a cancelled pull's space may still be freed. containerd
// syncs a download before it closes it, so on a busy disk the file keeps its blocks well after its removal.
func admitOnceFreed(ctx context.Context, verdict error, admit func() error) error {
	ctx, cancel := context.WithTimeout(ctx, freeingTimeout)
	defer cancel()
	for {
		// With no new verdict, the last one stands.
		if again := admit(); again == nil || isShortfall(again) {
			verdict = again
		}
		if verdict == nil || !clock.Sleep(ctx, 200*time.Millisecond) {
			return verdict
		}
	}
}

// removeOrphans removes what containerd was unpacking when it went away.
func (a *Admission) removeOrphans(ctx context.Context, p *pull, ended time.Time) {
	ctx, cancel := context.WithTimeout(ctx, restartTimeout)
	defer cancel()
	for p.layout != nil && clock.Sleep(ctx, time.Second/2) {
		// If it is the same containerd, it has cleaned up, and the snapshots are another pull's.
		daemon, err := containerd.FindDaemon(ctx, p.config.Containerd.Address)
		if err == nil && daemon.PID != p.layout.daemon.PID && p.layout.store.RemoveUnpacking(ctx, p.snapshotsSince(), ended) == nil {
			return
		}
	}
}
