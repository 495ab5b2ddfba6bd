package gate

import (
	"context"
	"errors"
	"io/fs"
	"slices"
	"sync"
	"time"

	"github.com/containerd/log"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/statefile"
	"github.com/gpuguard/gpuguard/storage/api"
	"github.com/gpuguard/gpuguard/storage/estimate"
)

const (
	// verdictTime is what the estimate leaves of the verifier's time, for the ledger and the reply.
	verdictTime = 1500 * time.Millisecond
	// restoreTimeout bounds how long the gate's start waits for containerd.
	restoreTimeout = 3 * time.Second
	// defaultExpiry applies where stalled pulls are never cancelled.
	defaultExpiry = time.Minute
)

// door is the way in for the pulls that containerd's verifier reports. The gate
// hears of no end to them, and they go on when it restarts.
type door struct {
	// saving keeps the file's versions in order.
	saving sync.Mutex
}

// doorEntry is such a pull in the ledger's file.
type doorEntry struct {
	Image   string             `json:"image"`
	Root    ocispec.Descriptor `json:"root"`
	Started time.Time          `json:"started"`
	Plan    estimate.Plan      `json:"plan"`
}

func (e doorEntry) damaged() bool {
	return e.Root.Digest.Validate() != nil || slices.ContainsFunc(e.Plan.Layers, func(l estimate.Layer) bool {
		return errors.Join(l.Blob.Validate(), l.ChainID.Validate()) != nil || min(l.Download, l.Snapshot.Bytes, l.Snapshot.Inodes) < 0
	})
}

func newDoorPull(image string, root ocispec.Descriptor, settings config.Config) *pull {
	p := newPull(&cri.PullImageRequest{Image: &cri.ImageSpec{Image: image}}, settings)
	p.root = ocispec.Descriptor{MediaType: root.MediaType, Digest: root.Digest, Size: root.Size}
	return p
}

func (a *Admission) verify(ctx context.Context, request api.VerifyRequest) (api.VerifyResponse, error) {
	if err := request.Root.Digest.Validate(); err != nil {
		return api.VerifyResponse{}, err
	}
	p := newDoorPull(request.Image, request.Root, a.Config(ctx))
	if p.settings.Reserve.Mode == config.Off || a.carries(p.image) {
		return api.VerifyResponse{}, nil
	}
	if refusal := a.admit(p.logging(ctx), p); refusal != nil {
		return api.VerifyResponse{Refusal: refusal.Error()}, nil
	}
	if len(p.need) == 0 {
		a.leave(p)
		return api.VerifyResponse{}, nil
	}
	a.flight.watch(p)
	a.saveDoor(ctx)
	return api.VerifyResponse{}, nil
}

// carries reports whether a pull of the image has come through the gate, and so has been judged.
func (a *Admission) carries(image string) (found bool) {
	a.flight.locked(func() {
		found = len(a.flight.where(func(p *pull) bool {
			name, _ := estimate.Normalize(p.image)
			return !p.viaVerifier() && name == image
		})) > 0
	})
	return found
}

// expireDoor ends the reservations whose layers have all landed, or have stopped arriving.
func (a *Admission) expireDoor(ctx context.Context) {
	var over []*pull
	a.flight.locked(func() {
		over = slices.DeleteFunc(a.flight.running(), func(p *pull) bool {
			expiry := p.settings.Reserve.StallTimeout.Duration
			if expiry == 0 {
				expiry = defaultExpiry
			}
			unpacking := false
			for key := range a.flight.landings.Unwritten(p.need) {
				unpacking = unpacking || key.Snapshot
			}
			return !p.viaVerifier() || unpacking && !p.progress.Stalled(expiry)
		})
	})
	for _, p := range over {
		a.learnSizes(ctx, p)
		a.leave(p)
	}
	if len(over) > 0 {
		a.saveDoor(ctx)
	}
}

func (a *Admission) saveDoor(ctx context.Context) {
	if a.LedgerPath == "" {
		return
	}
	a.door.saving.Lock()
	defer a.door.saving.Unlock()
	entries := []doorEntry{}
	a.flight.locked(func() {
		for _, p := range a.flight.where((*pull).viaVerifier) {
			entries = append(entries, doorEntry{Image: p.image, Root: p.root, Started: p.started, Plan: p.plan})
		}
	})
	if err := statefile.Save(a.LedgerPath, entries); err != nil {
		log.G(ctx).WithError(err).Warn("the verifier's reservations will not outlast the gate")
	}
}

// restoreDoor takes up the reservations of the last gate. If containerd is away, so are their pulls.
func (a *Admission) restoreDoor(ctx context.Context) {
	entries, err := statefile.Load[[]doorEntry](a.LedgerPath)
	if errors.Is(err, fs.ErrNotExist) || err == nil && len(entries) == 0 {
		return
	}
	defer a.saveDoor(ctx)
	settings := a.Config(ctx)
	opening, cancel := context.WithTimeout(ctx, restoreTimeout)
	defer cancel()
	site, siteErr := a.openSite(opening, settings)
	if err := errors.Join(err, siteErr); err != nil {
		log.G(ctx).WithError(err).Warn("starting with an empty ledger")
		return
	}
	for _, entry := range slices.DeleteFunc(entries, doorEntry.damaged) {
		p := newDoorPull(entry.Image, entry.Root, settings)
		p.site, p.started, p.plan, p.need = site, entry.Started, entry.Plan, site.need(entry.Plan.Layers, true)
		p.release = a.ledger.ReserveUnchecked(p.need)
		a.flight.add(p)
		a.flight.admit(p)
		a.flight.watch(p)
	}
}
