package gate

import (
	"context"
	"slices"
	"time"

	"github.com/containerd/log"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/storage/estimate"
	"github.com/gpuguard/gpuguard/storage/ledger"
	"github.com/gpuguard/gpuguard/storage/reclaim"
)

const removalTimeout = 2 * time.Minute

// step is the removal of an image, with what it frees.
type step struct {
	image reclaim.Image
	frees ledger.Need
}

func (a *Admission) removable(ctx context.Context, site *site) ([]step, error) {
	images, err := site.store.Images(ctx, func(ctx context.Context, root ocispec.Descriptor) (keys []ledger.Key, err error) {
		layers, err := estimate.Local(ctx, root, site.store)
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
	reserve := site.settings.Reserve
	planned := reclaim.Steps(images, reclaim.Policy{Keep: reserve.KeepImages, Since: time.Now().Add(-reserve.KeepRecent.Duration), Wanted: a.flight.wantedLayers()})
	var keys []ledger.Key
	for _, s := range planned {
		keys = append(keys, s.Frees...)
	}
	sizes, err := site.store.Stored(ctx, keys)
	steps := make([]step, len(planned))
	for i, s := range planned {
		steps[i] = step{image: s.Image, frees: ledger.Need{}}
		for _, key := range s.Frees {
			steps[i].frees[key] = ledger.Item{Device: site.deviceOf(key), Bytes: sizes[key].Bytes, Inodes: sizes[key].Inodes}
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
func (a *Admission) reclaimable(ctx context.Context, site *site) ledger.Need {
	steps, err := a.removable(ctx, site)
	if err != nil {
		log.G(ctx).WithError(err).Warn("cannot tell which images are unused")
		return nil
	}
	return freedBy(steps)
}

// keepRoom makes room after each survey.
func (a *Admission) keepRoom(ctx context.Context) {
	for a.flight.toKeepRoom.wait(ctx, 0) {
		a.makeRoom(ctx)
	}
}

// makeRoom removes images, one at a time, until the pulls on credit have the room that they have earned.
func (a *Admission) makeRoom(ctx context.Context) {
	a.removal.making.Lock()
	defer a.removal.making.Unlock()
	ctx, cancel := context.WithTimeout(ctx, removalTimeout)
	defer cancel()
	for tried := map[string]bool{}; ; {
		p, due, _ := a.deficit()
		if !due.Any() {
			return
		}
		ctx := p.logging(ctx)
		// The list is made anew each time, since a removal takes a while.
		steps, err := a.removable(ctx, p.site)
		steps = slices.DeleteFunc(steps, func(s step) bool { return tried[s.image.ID] })
		// The listing took time too.
		a.refresh(ctx, p.site, a.ledger.Reserved(), unpackingPatience)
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
func (a *Admission) deficit() (creditor *pull, due, whole reclaim.Deficit) {
	var claims reclaim.Claims
	a.flight.locked(func() {
		f := a.flight
		claims.Reserved = f.landings.Unwritten(needOf(f.where(func(p *pull) bool { return !p.grant.NeedsImageGC })))
		for _, p := range f.where(func(p *pull) bool { return p.grant.NeedsImageGC && p.stopped == nil }) {
			creditor = p
			if requests := p.promised; requests == nil {
				claims.PullsNeedingGC = append(claims.PullsNeedingGC, reclaim.PullNeedingGC{Unwritten: f.landings.Unwritten(p.need), Written: p.proven, InitialAllowance: p.headStart})
			} else if requests.Own+requests.Others > claims.Requests.Own+claims.Requests.Others {
				claims.Requests = *requests
			}
		}
	})
	if creditor == nil || creditor.settings.Reserve.Mode != config.Enforce {
		return nil, nil, nil
	}
	budgets, _ := creditor.site.Budgets()
	due, whole = claims.Deficits(budgets)
	return creditor, due, whole
}
