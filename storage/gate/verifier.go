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

// verifierPulls tracks the pulls that containerd's image verifier reports. The gate is not
// told when they finish, so they expire. They continue while the gate restarts.
type verifierPulls struct {
	// saving guards the ledger's file, so that a newer version is never overwritten by an older
	// version. It is held across the write, and pullTracker.mu is taken under it.
	saving sync.Mutex
}

// persistedReservation is such a pull in the ledger's file.
type persistedReservation struct {
	Image   string             `json:"image"`
	Root    ocispec.Descriptor `json:"root"`
	Started time.Time          `json:"started"`
	Plan    estimate.Plan      `json:"plan"`
}

func (e persistedReservation) damaged() bool {
	return e.Root.Digest.Validate() != nil || slices.ContainsFunc(e.Plan.Layers, func(l estimate.Layer) bool {
		return errors.Join(l.Blob.Validate(), l.ChainID.Validate()) != nil || min(l.Download, l.Snapshot.Bytes, l.Snapshot.Inodes) < 0
	})
}

func newVerifierPull(image string, root ocispec.Descriptor, cfg config.Config) *pull {
	p := newPull(&cri.PullImageRequest{Image: &cri.ImageSpec{Image: image}}, cfg)
	p.root = ocispec.Descriptor{MediaType: root.MediaType, Digest: root.Digest, Size: root.Size}
	return p
}

func (a *Admission) verify(ctx context.Context, request api.VerifyRequest) (api.VerifyResponse, error) {
	if err := request.Root.Digest.Validate(); err != nil {
		return api.VerifyResponse{}, err
	}
	p := newVerifierPull(request.Image, request.Root, a.Config(ctx))
	if p.config.Reserve.Mode == config.Off || a.isProxying(p.image) {
		return api.VerifyResponse{}, nil
	}
	if refusal := a.admit(p.logging(ctx), p); refusal != nil {
		return api.VerifyResponse{Refusal: refusal.Error()}, nil
	}
	if len(p.need) == 0 {
		a.releasePull(p)
		return api.VerifyResponse{}, nil
	}
	a.tracker.watch(p)
	a.saveVerifierPulls(ctx)
	return api.VerifyResponse{}, nil
}

// isProxying reports whether a pull of the image has come through the gate, and so has been admitted.
func (a *Admission) isProxying(image string) (found bool) {
	a.tracker.locked(func() {
		found = len(a.tracker.where(func(p *pull) bool {
			name, _ := estimate.Normalize(p.image)
			return !p.viaVerifier() && name == image
		})) > 0
	})
	return found
}

// expireVerifierPulls ends the reservations whose layers have all been written, or have stopped arriving.
func (a *Admission) expireVerifierPulls(ctx context.Context) {
	var over []*pull
	a.tracker.locked(func() {
		over = slices.DeleteFunc(a.tracker.running(), func(p *pull) bool {
			expiry := p.config.Reserve.StallTimeout.Duration
			if expiry == 0 {
				expiry = defaultExpiry
			}
			unpacking := false
			for key := range a.tracker.usage.Unwritten(p.need) {
				unpacking = unpacking || key.Snapshot
			}
			return !p.viaVerifier() || unpacking && !p.progress.Stalled(expiry)
		})
	})
	for _, p := range over {
		a.learnSizes(ctx, p)
		a.releasePull(p)
	}
	if len(over) > 0 {
		a.saveVerifierPulls(ctx)
	}
}

func (a *Admission) saveVerifierPulls(ctx context.Context) {
	if a.LedgerPath == "" {
		return
	}
	a.verifierPulls.saving.Lock()
	defer a.verifierPulls.saving.Unlock()
	entries := []persistedReservation{}
	a.tracker.locked(func() {
		for _, p := range a.tracker.where((*pull).viaVerifier) {
			entries = append(entries, persistedReservation{Image: p.image, Root: p.root, Started: p.started, Plan: p.plan})
		}
	})
	if err := statefile.Save(a.LedgerPath, entries); err != nil {
		log.G(ctx).WithError(err).Warn("the verifier's reservations will not outlast the gate")
	}
}

// restoreVerifierPulls takes up the reservations of the last gate. If containerd is away, so are their pulls.
func (a *Admission) restoreVerifierPulls(ctx context.Context) {
	entries, err := statefile.Load[[]persistedReservation](a.LedgerPath)
	if errors.Is(err, fs.ErrNotExist) || err == nil && len(entries) == 0 {
		return
	}
	defer a.saveVerifierPulls(ctx)
	cfg := a.Config(ctx)
	opening, cancel := context.WithTimeout(ctx, restoreTimeout)
	defer cancel()
	layout, layoutErr := a.readLayout(opening, cfg)
	if err := errors.Join(err, layoutErr); err != nil {
		log.G(ctx).WithError(err).Warn("starting with an empty ledger")
		return
	}
	for _, entry := range slices.DeleteFunc(entries, persistedReservation.damaged) {
		p := newVerifierPull(entry.Image, entry.Root, cfg)
		p.layout, p.started, p.plan, p.need = layout, entry.Started, entry.Plan, layout.need(entry.Plan.Layers, true)
		p.release = a.ledger.ReserveUnchecked(p.need)
		a.tracker.add(p)
		a.tracker.admit(p)
		a.tracker.watch(p)
	}
}
