package api

import (
	"github.com/opencontainers/go-digest"
)

// EstimateMethod estimates the size of a pull and checks whether it would fit. It does not start the pull.
const EstimateMethod Method[EstimateRequest, EstimateResponse] = "Estimate"

// EstimateRequest describes the pull to estimate.
type EstimateRequest struct {
	Image    string `json:"image"`
	Username string `json:"username"`
	Password string `json:"password"`
	// Request is the ephemeral-storage request, in bytes, of the pod that would use the image.
	Request int64 `json:"request"`
}

// Verdict says whether a pull would fit on the node.
type Verdict string

// The values of Verdict.
const (
	// Fits means that the pull fits now.
	Fits Verdict = "fits"
	// FitsAfterRemoval means that the pull fits after the gate removes unused images.
	FitsAfterRemoval Verdict = "fits-after-removal"
	// MayFit means that only the lower bound of the estimate fits. The gate would try the pull.
	MayFit Verdict = "may-fit"
	// NotNow means that the pull does not fit until space is freed.
	NotNow Verdict = "not-now"
	// Never means that the pull would not fit even on an empty filesystem.
	Never Verdict = "never"
)

// EstimateResponse is the estimated disk usage of a pull on this node, and whether the pull would fit.
type EstimateResponse struct {
	Image  string        `json:"image"`
	Digest digest.Digest `json:"digest"`
	Layers []Layer       `json:"layers"`
	// Need is the pull's peak disk usage: the blobs and the snapshots that the node does not have yet.
	Need        Footprint    `json:"need"`
	Filesystems []Filesystem `json:"filesystems"`
	Verdict     Verdict      `json:"verdict"`
	// Shortfall explains why the estimated size does not fit. It is empty if that size fits.
	Shortfall string `json:"shortfall,omitempty"`
}

// Layer is the estimated disk usage of one layer of an image.
type Layer struct {
	Blob    digest.Digest `json:"blob"`
	ChainID digest.Digest `json:"chainID"`
	// Download is the size of the compressed blob.
	Download int64 `json:"download"`
	// Snapshot is the likely size of the unpacked layer, and Least is its lower bound.
	Snapshot Footprint `json:"snapshot"`
	Least    Footprint `json:"least"`
	// Basis names the source of the unpacked size, such as "sampled" or "measured".
	Basis string `json:"basis,omitempty"`
	// Assumed is set if the registry did not serve the samples that are needed to estimate Snapshot.
	Assumed bool `json:"assumed"`
	// Present is set if the node already has the layer's snapshot.
	Present bool `json:"present"`
	// Lazy is set if the snapshotter may mount the layer without downloading it.
	Lazy bool `json:"lazy"`
}

// Footprint is an amount of disk space.
type Footprint struct {
	Bytes  int64 `json:"bytes"`
	Inodes int64 `json:"inodes"`
}
