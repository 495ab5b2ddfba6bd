package gate

import (
	"context"
	"slices"
	"time"

	"github.com/containerd/log"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/storage/ledger"
	"github.com/gpuguard/gpuguard/storage/reclaim"
)

const removalTimeout = 2 * time.Minute

// step is the removal of an image, with what it frees.
type step struct {
	image reclaim.Image
	frees ledger.Need
}

func (a *Admission) removable(ctx context.Context, layout *storageLayout) ([]step, error) {
	if layout.nodeConfig.ImageGCOff {
		return nil, nil
	}
	images, err := layout.store.Images(ctx, func(ctx context.Context, root ocispec.Descriptor) (keys []ledger.Key, err error) {
		layers, err := a.estimator.LocalLayers(ctx, root, layout.store)
		for _, layer := range layers {
			blob, snapshot := keysOf(layer, false)
			keys = append(keys, blob, snapshot)
		}
		return keys, err
	})
	if err != nil {
		return nil, err
	}
	for i, image := range images {
		if used := a.History.LastUsed(image.ID); used.After(image.LastUsed) {
			images[i].LastUsed = used
		}
	}
	reserve := layout.config.Reserve
	planned := reclaim.Steps(images, reclaim.Policy{
		Keep:            reserve.KeepImages,
		KeepUsedAfter:   time.Now().Add(-reserve.KeepRecent.Duration),
		KeepPulledAfter: time.Now().Add(-layout.nodeConfig.ImageMinimumAge.Duration),
		Named:           a.imagesOfPods(ctx, layout),
		Wanted:          a.tracker.wantedLayers(),
	})
	var keys []ledger.Key
	for _, s := range planned {
		keys = append(keys, s.Frees...)
	}
	sizes, err := layout.store.Stored(ctx, keys)
	steps := make([]step, len(planned))
	for i, s := range planned {
		steps[i] = step{image: s.Image, frees: ledger.Need{}}
		for _, key := range s.Frees {
			steps[i].frees[key] = ledger.Item{Device: layout.deviceOf(key), Bytes: sizes[key].Bytes, Inodes: sizes[key].Inodes}
		}
	}
	return steps, err
}

func freedBy(steps []step) ledger.Need {
	all := make([]ledger.Need, len(steps))
	for i, s := range steps {
		all[i] = s.frees
	}
	return ledger.Union(all...)
}

// reclaimable returns what the removal of every unused image would free.
func (a *Admission) reclaimable(ctx context.Context, layout *storageLayout) ledger.Need {
	steps, err := a.removable(ctx, layout)
	if err != nil {
		log.G(ctx).WithError(err).Warn("cannot tell which images are unused")
		return nil
	}
	return freedBy(steps)
}

// runImageGC frees space after each measurement of the pulls.
func (a *Admission) runImageGC(ctx context.Context) {
	for a.tracker.wakeImageGC.wait(ctx, 0) {
		a.freeSpace(ctx)
	}
}

// freeSpace removes unused images, one at a time, until every pull that needs image GC
// has free space for 25% more than it has written.
func (a *Admission) freeSpace(ctx context.Context) {
	a.removal.gcMu.Lock()
	defer a.removal.gcMu.Unlock()
	ctx, cancel := context.WithTimeout(ctx, removalTimeout)
	defer cancel()
	for tried := map[string]bool{}; ; {
		p, due, _ := a.deficit()
		if !due.Any() {
			return
		}
		ctx := p.logging(ctx)
		// The list is made anew each time, since a removal takes a while.
		steps, err := a.removable(ctx, p.layout)
		steps = slices.DeleteFunc(steps, func(s step) bool { return tried[s.image.ID] })
		// The listing took time too.
		a.refresh(ctx, p.layout, a.ledger.Reserved(), unpackingTimeout)
		if _, due, whole := a.deficit(); err != nil || len(steps) == 0 || !due.Any() || !whole.CoveredBy(freedBy(steps)) {
			return
		}
		tried[steps[0].image.ID] = true
		if err := a.remove(ctx, p, steps[0]); err != nil {
			log.G(ctx).WithError(err).Warn("cannot remove the unused image " + steps[0].image.Name())
		}
	}
}

// deficit returns what has to be freed now and in all, and a pull that it is for.
func (a *Admission) deficit() (requester *pull, due, whole reclaim.Deficit) {
	var claims reclaim.Claims
	a.tracker.locked(func() {
		f := a.tracker
		claims.Reserved = f.usage.Unwritten(needOf(f.where(func(p *pull) bool { return !p.decision.NeedsImageGC })))
		for _, p := range f.where(func(p *pull) bool { return p.decision.NeedsImageGC && p.stopped == nil }) {
			requester = p
			if !p.pulled {
				claims.PullsNeedingGC = append(claims.PullsNeedingGC, reclaim.PullNeedingGC{Unwritten: f.usage.Unwritten(p.need), Written: p.peakWritten, InitialAllowance: p.initialAllowance})
			}
		}
	})
	if requester == nil || requester.config.Reserve.Mode != config.Enforce {
		return nil, nil, nil
	}
	budgets, _ := requester.layout.Budgets()
	due, whole = claims.Deficits(budgets)
	return requester, due, whole
}
