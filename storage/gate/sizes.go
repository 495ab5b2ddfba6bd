package gate

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/gpuguard/gpuguard/storage/estimate"
	"github.com/gpuguard/gpuguard/storage/history"
	"github.com/gpuguard/gpuguard/storage/imagestore"
	"github.com/gpuguard/gpuguard/storage/ledger"
)

const (
	// boundLifetime is how long a size from a cancelled pull stands. Only another pull can correct it.
	boundLifetime = 24 * time.Hour
	// maxExtrapolation bounds the time for which an unpacking is taken to have kept its speed.
	maxExtrapolation = 100 * time.Millisecond
)

// snapshotOverhead is the directories around a snapshot's files, which containerd does not count.
var snapshotOverhead = estimate.Footprint{Bytes: 8 << 10, Inodes: 2}

// sizeKey names both digests, since a manifest can pair any blob with any snapshot.
func (s *site) sizeKey(layer estimate.Layer) string {
	return s.store.Snapshotter() + " " + layer.Blob.String() + " " + layer.ChainID.String()
}

// recall puts what earlier pulls wrote in the place of estimates.
func (a *Admission) recall(site *site, layers []estimate.Layer) {
	for i := range layers {
		layer := &layers[i]
		size, known := a.History.Size(site.sizeKey(*layer))
		if !known || layer.Present || !size.Whole && time.Since(size.Time) > boundLifetime {
			continue
		}
		written := estimate.Footprint{Bytes: size.Bytes, Inodes: size.Inodes}
		if size.Whole || written.Bytes > layer.Snapshot.Bytes {
			layer.Basis, layer.Assumed = estimate.Measured, false
		}
		if layer.Lazy = false; size.Whole {
			layer.Snapshot, layer.Least = written, written
		} else {
			layer.Snapshot, layer.Least = larger(layer.Snapshot, written), larger(layer.Least, written)
		}
	}
}

func larger(a, b estimate.Footprint) estimate.Footprint {
	return estimate.Footprint{Bytes: max(a.Bytes, b.Bytes), Inodes: max(a.Inodes, b.Inodes)}
}

// learnSizes records the layers of a pull that has landed.
func (a *Admission) learnSizes(ctx context.Context, p *pull) {
	ctx, cancel := context.WithTimeout(ctx, containerdTimeout)
	defer cancel()
	if landings, err := p.site.store.Stored(ctx, slices.Collect(maps.Keys(p.need))); err == nil {
		a.learnWhole(p, landings)
	}
}

func (a *Admission) learnWhole(p *pull, landings imagestore.UsageByKey) {
	for _, layer := range p.plan.Layers {
		// A layer that was mounted lazily has not shown its size.
		if blob, snapshot := keysOf(layer, p.viaVerifier()); landings[snapshot].Complete && (!layer.Lazy || landings[blob].Complete) {
			landed := landings[snapshot]
			a.History.Measured(p.site.sizeKey(layer), history.Size{
				Bytes: landed.Bytes + snapshotOverhead.Bytes, Inodes: landed.Inodes + snapshotOverhead.Inodes, Whole: true, Time: time.Now(),
			})
		}
	}
}

// learnFromStop records what a cancelled pull itself wrote, so that its retry is
// judged by that. How full the disk got says nothing: neighbours write too.
func (a *Admission) learnFromStop(ctx context.Context, p *pull, s *stop) {
	a.learnWhole(p, s.landings)
	if s.why != nearFloor && s.why != crowding {
		return
	}
	// containerd is removing the files by now, so a last look can only add to the survey's.
	looking, cancel := context.WithTimeout(ctx, unpackingPatience)
	defer cancel()
	last, _ := p.site.store.Unpacking(looking, p.snapshotsSince())
	sinceSurvey := int64(s.progress.Unpack.Speed * min(s.at.Sub(s.progress.Seen), maxExtrapolation).Seconds())
	written := maps.Clone(s.landings)
	for key, landed := range last {
		written[key] = imagestore.Usage{Bytes: max(landed.Bytes, written[key].Bytes), Inodes: max(landed.Inodes, written[key].Inodes)}
	}
	s.overran = s.overran || s.blames(written, p.need)
	for _, layer := range p.plan.Layers {
		if layer.Lazy && !layer.Present {
			a.learnNotLazy(looking, p, layer)
		}
		_, key := keysOf(layer, false)
		item, needed := p.need[key]
		landed := written[key]
		if !needed || landed.Complete || s.resource.of(ledger.Item{Bytes: landed.Bytes, Inodes: landed.Inodes}) <= s.resource.of(item) {
			continue
		}
		size := history.Size{Bytes: landed.Bytes, Inodes: landed.Inodes, Time: time.Now()}
		// With the room that it was denied, the same disk turns the retry down.
		if s.overran && s.resource.inodes {
			size.Inodes += s.distance
		} else if s.overran {
			size.Bytes = max(size.Bytes, s.landings[key].Bytes+sinceSurvey) + s.distance
		}
		a.History.Measured(p.site.sizeKey(layer), size)
	}
}

// learnNotLazy records a layer that a lazy snapshotter had containerd download after all.
func (a *Admission) learnNotLazy(ctx context.Context, p *pull, layer estimate.Layer) {
	blob, _ := keysOf(layer, false)
	if landings, _ := p.site.store.Stored(ctx, []ledger.Key{blob}); landings[blob].Bytes > 0 {
		a.History.Measured(p.site.sizeKey(layer), history.Size{Time: time.Now()})
	}
}
