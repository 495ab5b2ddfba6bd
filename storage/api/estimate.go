package api

import (
	"github.com/opencontainers/go-digest"
)

// EstimateMethod asks a running gate for a [EstimateResponse].
const EstimateMethod Method[EstimateRequest, EstimateResponse] = "Estimate"

// EstimateRequest is a pull that someone has in mind.
type EstimateRequest struct {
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

// EstimateResponse is what a pull would cost on this node.
type EstimateResponse struct {
	Image  string        `json:"image"`
	Digest digest.Digest `json:"digest"`
	Layers []Layer       `json:"layers"`
	// Need is the peak: the blobs that the node lacks, and the snapshots.
	Need        Footprint    `json:"need"`
	Filesystems []Filesystem `json:"filesystems"`
	Verdict     Verdict      `json:"verdict"`
	// Shortfall has the figures of a pull that does not fit by its estimate.
	Shortfall string `json:"shortfall,omitempty"`
}

// Layer is the estimated cost of one layer of an image.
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
	// Assumed is set if the registry served no samples of the layer.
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
