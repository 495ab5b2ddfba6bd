package gate

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/gpuguard/gpuguard/storage/estimate"
	"github.com/gpuguard/gpuguard/storage/imagestore"
	"github.com/gpuguard/gpuguard/storage/ledger"
	"github.com/gpuguard/gpuguard/storage/watchdog"
)

// pullTracker is the table of the pulls in flight.
type pullTracker struct {
	// mu guards pulls, usage, and the fields of each pull that say so. It is the innermost lock
	// of the gate: it may be taken under the ledger's admission lock, under removal's locks and
	// under verifierPulls.saving. The watchdog waits for it, so a function that is passed to
	// locked must not block or take another lock.
	mu sync.Mutex
	// pulls are in the order of their arrival.
	pulls []*pull
	// usage is the last measurement of the admitted pulls' blobs and snapshots.
	usage imagestore.UsageByKey

	// Each wakes one task.
	wakeWatchdog, wakeProgress, wakeImageGC signal
}

func newPullTracker() *pullTracker {
	return &pullTracker{
		usage:        imagestore.UsageByKey{},
		wakeWatchdog: make(signal, 1), wakeProgress: make(signal, 1), wakeImageGC: make(signal, 1),
	}
}

type signal chan struct{}

func (s signal) raise() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// wait returns at the signal, or after a pause unless that is 0. It reports whether ctx has yet to end.
func (s signal) wait(ctx context.Context, pause time.Duration) bool {
	var timeout <-chan time.Time
	if pause > 0 {
		timeout = time.After(pause)
	}
	select {
	case <-ctx.Done():
	case <-s:
	case <-timeout:
	}
	return ctx.Err() == nil
}

func (t *pullTracker) locked(do func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	do()
}

func (t *pullTracker) add(p *pull) { t.locked(func() { t.pulls = append(t.pulls, p) }) }

func (t *pullTracker) setPlan(p *pull, plan estimate.Plan) { t.locked(func() { p.plan = plan }) }

// admit marks a pull as admitted, and lowers every pull's headroom to the headroom that this admission leaves.
// The lower headroom stays after this pull has finished.
func (t *pullTracker) admit(p *pull) {
	t.locked(func() {
		p.admitted = true
		for device, left := range p.decision.Headroom {
			for _, other := range t.pulls {
				if before, known := other.headroom[device]; known {
					other.headroom[device] = ledger.Item{Bytes: min(left.Bytes, before.Bytes), Inodes: min(left.Inodes, before.Inodes)}
				} else {
					other.headroom[device] = left
				}
			}
		}
	})
}

func (t *pullTracker) watch(p *pull) {
	t.locked(func() {
		download, unpack := phases(t.usage, p.need)
		p.progress, p.watched = watchdog.Start(download, unpack, time.Now()), p.layout != nil
	})
	t.wakeWatchdog.raise()
	t.wakeProgress.raise()
}

// markPulled stops watching a pull that has finished.
func (t *pullTracker) markPulled(p *pull) {
	t.locked(func() { p.watched, p.pulled = false, true })
}

func (t *pullTracker) remove(p *pull) {
	t.locked(func() {
		t.pulls = slices.DeleteFunc(t.pulls, func(other *pull) bool { return other == p })
		t.forget()
	})
}

// forget drops the usage of the layers that no pull in flight needs, since containerd may remove them.
func (t *pullTracker) forget() {
	need := t.need()
	maps.DeleteFunc(t.usage, func(key ledger.Key, _ imagestore.Usage) bool { _, wanted := need[key]; return !wanted })
}

// where returns the admitted pulls that pass a test. The caller holds the lock.
func (t *pullTracker) where(test func(*pull) bool) []*pull {
	return slices.DeleteFunc(slices.Clone(t.pulls), func(p *pull) bool { return !p.admitted || !test(p) })
}

// running returns the watched pulls that have not been stopped. The caller holds the lock.
func (t *pullTracker) running() []*pull {
	return t.where(func(p *pull) bool { return p.watched && (p.stopped == nil || p.audited()) })
}

// need returns that of all admitted pulls. The caller holds the lock.
func (t *pullTracker) need() ledger.Need { return needOf(t.admitted()) }

// admitted needs the lock too.
func (t *pullTracker) admitted() []*pull { return t.where(func(*pull) bool { return true }) }

// usageOf returns a copy of what was last seen of a need. The caller holds the lock.
func (t *pullTracker) usageOf(need ledger.Need) imagestore.UsageByKey {
	usageByKey := imagestore.UsageByKey{}
	for key := range need {
		usageByKey[key] = t.usage[key]
	}
	return usageByKey
}

func needOf(pulls []*pull) ledger.Need {
	needs := make([]ledger.Need, len(pulls))
	for i, p := range pulls {
		needs[i] = p.need
	}
	return ledger.Union(needs...)
}

// unshared returns the part of a need that no pull in flight has too.
func (t *pullTracker) unshared(need ledger.Need) ledger.Need {
	own := maps.Clone(need)
	t.locked(func() {
		for key := range t.need() {
			delete(own, key)
		}
	})
	return own
}

// wantedLayers returns those that the pulls in flight will write or stand on.
func (t *pullTracker) wantedLayers() map[ledger.Key]bool {
	wanted := map[ledger.Key]bool{}
	t.locked(func() {
		for _, p := range t.pulls {
			for _, layer := range p.plan.Layers {
				blob, snapshot := keysOf(layer, false)
				wanted[blob], wanted[snapshot] = true, true
			}
		}
	})
	return wanted
}

func phases(usageByKey imagestore.UsageByKey, need ledger.Need) (download, unpack watchdog.Phase) {
	unwritten := usageByKey.Unwritten(need)
	for key := range need {
		phase := &download
		if key.Snapshot {
			phase = &unpack
		}
		phase.Done, phase.Left = phase.Done+usageByKey[key].Bytes, phase.Left+unwritten[key].Bytes
	}
	return download, unpack
}
