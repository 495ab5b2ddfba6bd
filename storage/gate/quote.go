package gate

import (
	"context"
	"errors"

	"github.com/opencontainers/go-digest"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuguard/gpuguard/storage/control"
	"github.com/gpuguard/gpuguard/storage/estimate"
	"github.com/gpuguard/gpuguard/storage/ledger"
)

// EstimateMethod asks a running gate for a [Quote].
const EstimateMethod control.Method[Query, Quote] = "Estimate"

// Query is a pull that someone has in mind.
type Query struct {
	Image    string `json:"image"`
	Username string `json:"username"`
	Password string `json:"password"`
	// Request is the ephemeral storage that its pod would ask for.
	Request int64 `json:"request"`
}

// Verdict is what the gate would do with a pull.
type Verdict string

// The verdicts.
const (
	Fits             Verdict = "fits"
	FitsAfterRemoval Verdict = "fits-after-removal"
	// MayFit is a pull that is tried, since it fits if its estimate is too high.
	MayFit Verdict = "may-fit"
	NotNow Verdict = "not-now"
	Never  Verdict = "never"
)

// Quote is what a pull would cost on this node.
type Quote struct {
	Image  string           `json:"image"`
	Digest digest.Digest    `json:"digest"`
	Layers []estimate.Layer `json:"layers"`
	// Need is the peak: the blobs that the node lacks, and the snapshots.
	Need        estimate.Footprint `json:"need"`
	Filesystems []Filesystem       `json:"filesystems"`
	Verdict     Verdict            `json:"verdict"`
	// Shortfall has the figures of a pull that does not fit by its estimate.
	Shortfall string `json:"shortfall,omitempty"`
}

// Estimate judges a pull as the gate would now, and reserves nothing.
func (a *Admission) Estimate(ctx context.Context, query Query) (Quote, error) {
	a.prepare(ctx)
	image, err := estimate.Normalize(query.Image)
	if err != nil {
		return Quote{}, err
	}
	p := newPull(&cri.PullImageRequest{Image: &cri.ImageSpec{Image: image}, Auth: &cri.AuthConfig{Username: query.Username, Password: query.Password}}, a.Settings(ctx))
	p.request.Own, p.cancel = min(query.Request, maxRequest), func(error) {}
	// Among the pulls, its layers count as wanted.
	a.flight.add(p)
	defer a.flight.remove(p)
	if err := a.assess(ctx, p); err != nil {
		return Quote{}, err
	}
	quote, node := Quote{Image: image, Digest: p.plan.Digest, Layers: p.plan.Layers, Verdict: Fits}, ledgerNode{p.site, a}
	unwritten, err := node.Unwritten(ctx, p.need)
	if err != nil {
		return Quote{}, err
	}
	for _, item := range unwritten {
		quote.Need.Bytes, quote.Need.Inodes = quote.Need.Bytes+item.Bytes, quote.Need.Inodes+item.Inodes
	}
	if _, quote.Filesystems, err = a.filesystems(ctx, p.site); err != nil {
		return Quote{}, err
	}

	grant, err := a.ledger.Check(ctx, node, a.claimOf(p))
	shortfall, short := errors.AsType[*ledger.Shortfall](err)
	if !short {
		if grant.OnCredit {
			quote.Verdict = FitsAfterRemoval
		}
		return quote, err
	}
	if quote.Verdict, quote.Shortfall = NotNow, shortfall.Error(); shortfall.Never() {
		quote.Verdict = Never
	}
	if trial, worthIt := trialOf(p, err); worthIt {
		if _, err := a.ledger.Check(ctx, node, trial); err == nil {
			quote.Verdict = MayFit
		}
	}
	return quote, nil
}
