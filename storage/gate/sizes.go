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
func (s *storageLayout) sizeKey(layer estimate.Layer) string {
	return s.store.Snapshotter() + " " + layer.Blob.String() + " " + layer.ChainID.String()
}

// recall puts what earlier pulls wrote in the place of estimates.
func (a *Admission) recall(layout *storageLayout, layers []estimate.Layer) {
	for i := range layers {
		layer := &layers[i]
		size, known := a.History.Size(layout.sizeKey(*layer))
		if !known || layer.Present || !size.Complete && time.Since(size.Time) > boundLifetime {
			continue
		}
		written := estimate.Footprint{Bytes: size.Bytes, Inodes: size.Inodes}
		if size.Complete || written.Bytes > layer.Snapshot.Bytes {
			layer.Basis, layer.Assumed = estimate.Measured, false
		}
		layer.Lazy = false
		if size.Complete {
			layer.Snapshot, layer.Least = written, written
		} else {
			layer.Snapshot, layer.Least = larger(layer.Snapshot, written), larger(layer.Least, written)
		}
	}
}

func larger(a, b estimate.Footprint) estimate.Footprint {
	return estimate.Footprint{Bytes: max(a.Bytes, b.Bytes), Inodes: max(a.Inodes, b.Inodes)}
}

// learnSizes records the layers of a finished pull.
func (a *Admission) learnSizes(ctx context.Context, p *pull) {
	ctx, cancel := context.WithTimeout(ctx, containerdTimeout)
	defer cancel()
	if usageByKey, err := p.layout.store.Stored(ctx, slices.Collect(maps.Keys(p.need))); err == nil {
		a.learnWhole(p, usageByKey)
	}
}

func (a *Admission) learnWhole(p *pull, usageByKey imagestore.UsageByKey) {
	for _, layer := range p.plan.Layers {
		// A layer that was mounted lazily has not shown its size.
		if blob, snapshot := keysOf(layer, p.viaVerifier()); usageByKey[snapshot].Complete && (!layer.Lazy || usageByKey[blob].Complete) {
			layerUsage := usageByKey[snapshot]
			a.History.RecordSize(p.layout.sizeKey(layer), history.Size{
				Bytes: layerUsage.Bytes + snapshotOverhead.Bytes, Inodes: layerUsage.Inodes + snapshotOverhead.Inodes, Complete: true, Time: time.Now(),
			})
		}
	}
}

// learnFromStop records what a cancelled pull itself wrote, so that its retry is
// checked against that size. How full the disk got says nothing: neighbours write too.
func (a *Admission) learnFromStop(ctx context.Context, p *pull, s *stop) {
	a.learnWhole(p, s.usage)
	if s.why != nearThreshold && s.why != crowding {
		return
	}
	// containerd is removing the files by now, so this measurement counts only where it is larger than the last.
	looking, cancel := context.WithTimeout(ctx, unpackingTimeout)
	defer cancel()
	last, _ := p.layout.store.Unpacking(looking, p.snapshotsSince())
	sinceMeasurement := int64(s.progress.Unpack.Speed * min(s.at.Sub(s.progress.LastObserved), maxExtrapolation).Seconds())
	written := maps.Clone(s.usage)
	for key, layerUsage := range last {
		written[key] = imagestore.Usage{Bytes: max(layerUsage.Bytes, written[key].Bytes), Inodes: max(layerUsage.Inodes, written[key].Inodes)}
	}
	s.overran = s.overran || s.exceededEstimate(written, p.need)
	for _, layer := range p.plan.Layers {
		if layer.Lazy && !layer.Present {
			a.learnNotLazy(looking, p, layer)
		}
		_, key := keysOf(layer, false)
		item, needed := p.need[key]
		layerUsage := written[key]
		if !needed || layerUsage.Complete || s.resource.of(ledger.Item{Bytes: layerUsage.Bytes, Inodes: layerUsage.Inodes}) <= s.resource.of(item) {
			continue
		}
		size := history.Size{Bytes: layerUsage.Bytes, Inodes: layerUsage.Inodes, Time: time.Now()}
		// Add the space that the pull was denied, so that a retry on the same disk is refused.
		if s.overran && s.resource.inodes {
			size.Inodes += s.distance
		} else if s.overran {
			size.Bytes = max(size.Bytes, s.usage[key].Bytes+sinceMeasurement) + s.distance
		}
		a.History.RecordSize(p.layout.sizeKey(layer), size)
	}
}

// learnNotLazy records a layer that a lazy snapshotter had containerd download after all.
func (a *Admission) learnNotLazy(ctx context.Context, p *pull, layer estimate.Layer) {
	blob, _ := keysOf(layer, false)
	if usageByKey, _ := p.layout.store.Stored(ctx, []ledger.Key{blob}); usageByKey[blob].Bytes > 0 {
		a.History.RecordSize(p.layout.sizeKey(layer), history.Size{Time: time.Now()})
	}
}
