package gate

import (
	"context"
	"errors"

	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuguard/gpuguard/storage/api"
	"github.com/gpuguard/gpuguard/storage/estimate"
	"github.com/gpuguard/gpuguard/storage/ledger"
)

// Estimate judges a pull as the gate would now, and reserves nothing.
func (a *Admission) Estimate(ctx context.Context, query api.EstimateRequest) (api.EstimateResponse, error) {
	a.prepare(ctx)
	image, err := estimate.Normalize(query.Image)
	if err != nil {
		return api.EstimateResponse{}, err
	}
	p := newPull(&cri.PullImageRequest{Image: &cri.ImageSpec{Image: image}, Auth: &cri.AuthConfig{Username: query.Username, Password: query.Password}}, a.Config(ctx))
	p.request.Own, p.cancel = min(query.Request, maxRequest), func(error) {}
	// Among the pulls, its layers count as wanted.
	a.flight.add(p)
	defer a.flight.remove(p)
	if err := a.assess(ctx, p); err != nil {
		return api.EstimateResponse{}, err
	}
	quote, node := api.EstimateResponse{Image: image, Digest: p.plan.Digest, Layers: apiLayers(p.plan.Layers), Verdict: api.Fits}, ledgerNode{p.site, a}
	unwritten, err := node.Unwritten(ctx, p.need)
	if err != nil {
		return api.EstimateResponse{}, err
	}
	for _, item := range unwritten {
		quote.Need.Bytes, quote.Need.Inodes = quote.Need.Bytes+item.Bytes, quote.Need.Inodes+item.Inodes
	}
	if _, quote.Filesystems, err = a.filesystems(ctx, p.site); err != nil {
		return api.EstimateResponse{}, err
	}

	grant, err := a.ledger.Check(ctx, node, a.claimOf(p))
	shortfall, short := errors.AsType[*ledger.Shortfall](err)
	if !short {
		if grant.NeedsImageGC {
			quote.Verdict = api.FitsAfterRemoval
		}
		return quote, err
	}
	if quote.Verdict, quote.Shortfall = api.NotNow, shortfall.Error(); shortfall.NeverFits() {
		quote.Verdict = api.Never
	}
	if trial, worthIt := trialOf(p, err); worthIt {
		if _, err := a.ledger.Check(ctx, node, trial); err == nil {
			quote.Verdict = api.MayFit
		}
	}
	return quote, nil
}

func apiLayers(layers []estimate.Layer) []api.Layer {
	converted := make([]api.Layer, len(layers))
	for i, layer := range layers {
		converted[i] = api.Layer{
			Blob:     layer.Blob,
			ChainID:  layer.ChainID,
			Download: layer.Download,
			Snapshot: api.Footprint(layer.Snapshot),
			Least:    api.Footprint(layer.Least),
			Basis:    string(layer.Basis),
			Assumed:  layer.Assumed,
			Present:  layer.Present,
			Lazy:     layer.Lazy,
		}
	}
	return converted
}
