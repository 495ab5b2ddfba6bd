package gate

import (
	"context"
	"errors"

	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuguard/gpuguard/storage/api"
	"github.com/gpuguard/gpuguard/storage/estimate"
	"github.com/gpuguard/gpuguard/storage/ledger"
)

// Estimate checks a pull as the gate would now, and reserves nothing.
func (a *Admission) Estimate(ctx context.Context, request api.EstimateRequest) (api.EstimateResponse, error) {
	a.prepare(ctx)
	image, err := estimate.Normalize(request.Image)
	if err != nil {
		return api.EstimateResponse{}, err
	}
	p := newPull(&cri.PullImageRequest{Image: &cri.ImageSpec{Image: image}, Auth: &cri.AuthConfig{Username: request.Username, Password: request.Password}}, a.Config(ctx))
	p.request.Own, p.cancel = min(request.Request, maxRequest), func(error) {}
	// Among the pulls, its layers count as wanted.
	a.tracker.add(p)
	defer a.tracker.remove(p)
	if err := a.assess(ctx, p); err != nil {
		return api.EstimateResponse{}, err
	}
	response, node := api.EstimateResponse{Image: image, Digest: p.plan.Digest, Layers: apiLayers(p.plan.Layers), Verdict: api.Fits}, ledgerNode{p.layout, a}
	unwritten, err := node.Unwritten(ctx, p.need)
	if err != nil {
		return api.EstimateResponse{}, err
	}
	for _, item := range unwritten {
		response.Need.Bytes, response.Need.Inodes = response.Need.Bytes+item.Bytes, response.Need.Inodes+item.Inodes
	}
	if _, response.Filesystems, err = a.filesystems(ctx, p.layout); err != nil {
		return api.EstimateResponse{}, err
	}

	decision, err := a.ledger.Check(ctx, node, a.claimOf(p))
	shortfall, short := errors.AsType[*ledger.Shortfall](err)
	if !short {
		if decision.NeedsImageGC {
			response.Verdict = api.FitsAfterRemoval
		}
		return response, err
	}
	if response.Verdict, response.Shortfall = api.NotNow, shortfall.Error(); shortfall.NeverFits() {
		response.Verdict = api.Never
	}
	if trial, worthIt := trialOf(p, err); worthIt {
		if _, err := a.ledger.Check(ctx, node, trial); err == nil {
			response.Verdict = api.MayFit
		}
	}
	return response, nil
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
