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

// flight is the table of the pulls under way. Its lock is never held across a
// call to anything, so that the watchdog cannot be kept waiting.
type flight struct {
	mu sync.Mutex
	// pulls are in the order of their arrival.
	pulls []*pull
	// landings is the last that was seen of the admitted pulls' needs.
	landings imagestore.UsageByKey

	// Each wakes one task.
	toGuard, toSurvey, toKeepRoom signal
}

func newFlight() *flight {
	return &flight{
		landings: imagestore.UsageByKey{},
		toGuard:  make(signal, 1), toSurvey: make(signal, 1), toKeepRoom: make(signal, 1),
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

func (f *flight) locked(do func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	do()
}

func (f *flight) add(p *pull) { f.locked(func() { f.pulls = append(f.pulls, p) }) }

func (f *flight) setPlan(p *pull, plan estimate.Plan) { f.locked(func() { p.plan = plan }) }

// admit also tells the other pulls how little the disk is now meant to keep, which holds after this one has landed.
func (f *flight) admit(p *pull) {
	f.locked(func() {
		p.admitted = true
		for device, left := range p.grant.Headroom {
			for _, other := range f.pulls {
				if before, known := other.spare[device]; known {
					other.spare[device] = ledger.Item{Bytes: min(left.Bytes, before.Bytes), Inodes: min(left.Inodes, before.Inodes)}
				} else {
					other.spare[device] = left
				}
			}
		}
	})
}

func (f *flight) watch(p *pull) {
	f.locked(func() {
		download, unpack := phases(f.landings, p.need)
		p.progress, p.watched = watchdog.Start(download, unpack, time.Now()), p.site != nil
	})
	f.toGuard.raise()
	f.toSurvey.raise()
}

// promise ends the watch over a pull that has landed.
func (f *flight) promise(p *pull, requests ledger.Requests) {
	f.locked(func() { p.watched, p.promised = false, &requests })
}

func (f *flight) remove(p *pull) {
	f.locked(func() {
		f.pulls = slices.DeleteFunc(f.pulls, func(other *pull) bool { return other == p })
		f.forget()
	})
}

// forget drops what has landed for no pull in flight, since containerd may remove it.
func (f *flight) forget() {
	need := f.need()
	maps.DeleteFunc(f.landings, func(key ledger.Key, _ imagestore.Usage) bool { _, wanted := need[key]; return !wanted })
}

// where returns the admitted pulls that pass a test. The caller holds the lock.
func (f *flight) where(test func(*pull) bool) []*pull {
	return slices.DeleteFunc(slices.Clone(f.pulls), func(p *pull) bool { return !p.admitted || !test(p) })
}

// running returns the watched pulls that have not been stopped. The caller holds the lock.
func (f *flight) running() []*pull {
	return f.where(func(p *pull) bool { return p.watched && (p.stopped == nil || p.audited()) })
}

// need returns that of all admitted pulls. The caller holds the lock.
func (f *flight) need() ledger.Need { return needOf(f.admitted()) }

// admitted needs the lock too.
func (f *flight) admitted() []*pull { return f.where(func(*pull) bool { return true }) }

// landingsOf returns a copy of what was last seen of a need. The caller holds the lock.
func (f *flight) landingsOf(need ledger.Need) imagestore.UsageByKey {
	landings := imagestore.UsageByKey{}
	for key := range need {
		landings[key] = f.landings[key]
	}
	return landings
}

func needOf(pulls []*pull) ledger.Need {
	needs := make([]ledger.Need, len(pulls))
	for i, p := range pulls {
		needs[i] = p.need
	}
	return ledger.Union(needs...)
}

// unshared returns the part of a need that no pull in flight has too.
func (f *flight) unshared(need ledger.Need) ledger.Need {
	own := maps.Clone(need)
	f.locked(func() {
		for key := range f.need() {
			delete(own, key)
		}
	})
	return own
}

// wantedLayers returns those that the pulls in flight will write or stand on.
func (f *flight) wantedLayers() map[ledger.Key]bool {
	wanted := map[ledger.Key]bool{}
	f.locked(func() {
		for _, p := range f.pulls {
			for _, layer := range p.plan.Layers {
				blob, snapshot := keysOf(layer, false)
				wanted[blob], wanted[snapshot] = true, true
			}
		}
	})
	return wanted
}

func phases(landings imagestore.UsageByKey, need ledger.Need) (download, unpack watchdog.Phase) {
	unwritten := landings.Unwritten(need)
	for key := range need {
		phase := &download
		if key.Snapshot {
			phase = &unpack
		}
		phase.Done, phase.Left = phase.Done+landings[key].Bytes, phase.Left+unwritten[key].Bytes
	}
	return download, unpack
}
