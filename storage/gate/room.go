package gate

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/containerd/log"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/kubeapi"
	"github.com/gpuguard/gpuguard/internal/units"
	"github.com/gpuguard/gpuguard/storage/estimate"
	"github.com/gpuguard/gpuguard/storage/imagestore"
	"github.com/gpuguard/gpuguard/storage/ledger"
	"github.com/gpuguard/gpuguard/storage/reclaim"
)

const (
	removalTimeout = 2 * time.Minute
	// inUsePeriod is how often the images of containers are noted as used.
	inUsePeriod = time.Minute
)

// removal keeps the removal of an image apart from kubelet's asking for it.
type removal struct {
	// making is held while room is made.
	making sync.Mutex

	mu sync.Mutex
	// image is the one that is being removed, until done is closed.
	image string
	done  chan struct{}
}

// imageAskedFor notes that kubelet is about to use an image. If that is being
// removed, it waits until it is gone, and reports false.
func (a *Admission) imageAskedFor(ctx context.Context, id string) (stays bool) {
	a.removal.mu.Lock()
	removing, done := a.removal.image == id, a.removal.done
	a.History.Used(id, time.Now())
	a.removal.mu.Unlock()
	if removing {
		select {
		case <-done:
		case <-ctx.Done():
		}
	}
	return !removing
}

// noteImagesInUse keeps the image of a long job from looking old the moment that the job ends.
func (a *Admission) noteImagesInUse(ctx context.Context) {
	for sleep(ctx, inUsePeriod) {
		asking, cancel := context.WithTimeout(ctx, ledgerTimeout)
		used, _ := imagestore.ImagesInUse(asking, a.Containerd)
		cancel()
		for id := range used {
			a.History.Used(id, time.Now())
		}
	}
}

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
		p, deficit := a.deficit()
		if !deficit.Any() {
			return
		}
		ctx := p.logging(ctx)
		// The list is made anew each time, since a removal takes a while.
		steps, err := a.removable(ctx, p.site)
		steps = slices.DeleteFunc(steps, func(s step) bool { return tried[s.image.ID] })
		if err != nil || !deficit.CoveredBy(freedBy(steps)) {
			return
		}
		// The listing took time too.
		a.refresh(ctx, p.site, a.ledger.Reserved(), unpackingPatience)
		if _, deficit := a.deficit(); !deficit.Any() {
			return
		}
		tried[steps[0].image.ID] = true
		if err := a.remove(ctx, p, steps[0]); err != nil {
			log.G(ctx).WithError(err).Warn("cannot remove the unused image " + steps[0].image.Name())
		}
	}
}

// deficit returns what has to be freed now, and a pull that it is for. A pull on
// credit gets room for as much again as it has really written, so a manifest that
// overstates its size has nothing removed.
func (a *Admission) deficit() (creditor *pull, deficit reclaim.Deficit) {
	var (
		credit, paid, proven ledger.Need
		requests             ledger.Requests
	)
	a.flight.locked(func() {
		f := a.flight
		creditors := f.where(func(p *pull) bool { return p.grant.OnCredit && p.stopped == nil })
		for _, p := range creditors {
			creditor, proven = p, ledger.Union(proven, p.proven)
			if f.promised[p] && p.request.Own+p.request.Others > requests.Own+requests.Others {
				requests = p.request
			}
		}
		paid = f.landings.Unwritten(needOf(f.where(func(p *pull) bool { return !p.grant.OnCredit })))
		credit = f.landings.Unwritten(needOf(creditors))
	})
	if creditor == nil || creditor.settings.Reserve.Mode != config.Enforce {
		return nil, nil
	}
	for key := range paid {
		delete(credit, key)
	}
	budgets, _ := creditor.site.Budgets()
	deficit = reclaim.Deficit{}
	for _, budget := range budgets {
		usage := budget.Usage
		owed, earned, reserved := credit.On(usage.Device), proven.On(usage.Device), paid.On(usage.Device)
		if requests.Device == usage.Device {
			reserved.Bytes += requests.Own + requests.Others
		}
		short := ledger.Item{Bytes: budget.Floor.Bytes.Value + budget.Margin + reserved.Bytes + min(owed.Bytes, earned.Bytes) - usage.Available}
		if usage.Inodes > 0 {
			// Downloads come first and take no inodes, so these are earned as the bytes are.
			short.Inodes = budget.Floor.Inodes.Value + reserved.Inodes + min(owed.Inodes, earned.Inodes+earned.Bytes/bytesPerEarnedInode) - usage.InodesFree
		}
		deficit[usage.Device] = short
	}
	return creditor, deficit
}

const bytesPerEarnedInode = 4 << 10

func (a *Admission) remove(ctx context.Context, p *pull, s step) error {
	image, done := s.image, make(chan struct{})
	a.removal.mu.Lock()
	asked := a.History.LastUsed(image.ID).After(image.LastUsed)
	if !asked {
		a.removal.image, a.removal.done = image.ID, done
	}
	a.removal.mu.Unlock()
	if asked {
		return nil
	}
	err := p.site.store.RemoveImage(ctx, image.ID)
	a.removal.mu.Lock()
	a.removal.image = ""
	a.removal.mu.Unlock()
	close(done)
	if err != nil {
		return err
	}
	var freed int64
	for _, item := range s.frees {
		freed += item.Bytes
	}
	log.G(ctx).WithFields(log.Fields{"removed": image.Name(), "lastUsed": image.LastUsed.UTC().Format(time.RFC3339), "freed": units.Bytes(freed)}).Info("removed an unused image")
	// The image may be another tenant's, so the pod is not told its name.
	go a.emit(context.WithoutCancel(ctx), p, kubeapi.Event{Reason: "ImageRemoved", Message: fmt.Sprintf("removed an unused image of %s to make room for %q", units.Bytes(freed), p.image)})
	return nil
}
