// Package estimate works out what a pull will write, without downloading the image.
package estimate

import (
	"context"
	"time"

	"github.com/containerd/log"
	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/identity"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/errgroup"
	"k8s.io/utils/lru"
)

const (
	// probeTimeout bounds the delay that a slow registry's blobs add to a pull.
	probeTimeout = 5 * time.Second
	cachedLayers = 4096
)

// Layer is the cost of a layer.
type Layer struct {
	Blob    digest.Digest `json:"blob"`
	ChainID digest.Digest `json:"chainID"`
	// Download is the blob's size. It stays on disk beside the snapshot at
	// least until the pull has ended.
	Download int64     `json:"download"`
	Snapshot Footprint `json:"snapshot"`
	// Least is what the snapshot takes if the estimate is as much too high as it can be.
	Least Footprint `json:"least"`
	Basis Basis     `json:"basis,omitempty"`
	// Assumed is set if the registry would not serve the parts that Snapshot is measured from.
	Assumed bool `json:"assumed"`
	// Present is set if the node has the snapshot, so that the layer costs nothing.
	Present bool `json:"present"`
	// Lazy is set if the snapshotter may mount the layer without downloading it.
	Lazy bool `json:"lazy"`
}

func (l *Layer) setSize(size layerSize) {
	l.Snapshot, l.Least, l.Basis = size.likely, size.least, size.basis
}

// Plan is what a name stands for now.
type Plan struct {
	// Digest is that of the index or manifest that the name resolves to.
	Digest digest.Digest `json:"digest"`
	Layers []Layer       `json:"layers"`
	// Partial is set if the pull may download more than these layers.
	Partial bool `json:"partial,omitempty"`
}

// Store is what the node already has.
type Store interface {
	HasSnapshot(ctx context.Context, chainID digest.Digest) (bool, error)
	// ReadBlob returns a manifest or a config, or fails if it is not there.
	ReadBlob(ctx context.Context, desc ocispec.Descriptor) ([]byte, error)
}

// BlobWriter is a [Store] that takes the documents which an estimate has fetched,
// so that neither the pull nor the next estimate fetches them again.
type BlobWriter interface {
	WriteBlob(ctx context.Context, desc ocispec.Descriptor, data []byte) error
}

// Local returns the layers, without their unpacked sizes, of an image whose documents the store has.
func Local(ctx context.Context, root ocispec.Descriptor, store Store) ([]Layer, error) {
	repo := &repository{store: store}
	blobs, diffIDs, err := readLayers(ctx, repo.readDocument, descriptor{MediaType: root.MediaType, Digest: root.Digest, Size: root.Size})
	layers := make([]Layer, len(blobs))
	for i, chainID := range identity.ChainIDs(diffIDs) {
		layers[i] = Layer{Blob: blobs[i].Digest, ChainID: chainID, Download: blobs[i].Size}
	}
	return layers, err
}

// Estimator samples each layer once.
type Estimator struct {
	// sizes maps a layerKey to a layerSize.
	sizes *lru.Cache
}

// layerKey has more than the digest, which samples cannot be checked against:
// one repository must not set the size of another's layer.
type layerKey struct {
	repository string
	blob       digest.Digest
	size       int64
	declared   int64
	codec      *codec
}

// New returns an Estimator that has seen nothing.
func New() *Estimator { return &Estimator{sizes: lru.New(cachedLayers)} }

// Plan returns every layer of the image for this machine's platform.
func (e *Estimator) Plan(ctx context.Context, source Source, store Store) (_ Plan, err error) {
	logger := log.G(ctx)
	ctx = withoutLog(ctx)
	defer func() { err = redact(err) }()
	repo := &repository{store: store}
	defer repo.close()
	if err := repo.open(ctx, source); err != nil {
		return Plan{}, err
	}
	partial := false
	blobs, diffIDs, err := readLayers(ctx, func(ctx context.Context, desc descriptor) (document, error) {
		doc, err := repo.readDocument(ctx, desc)
		partial = partial || doc.mayDownloadMore()
		return doc, err
	}, repo.root)
	if err != nil {
		return Plan{}, err
	}
	plan := Plan{Digest: repo.root.Digest, Layers: make([]Layer, len(blobs)), Partial: partial}
	for i, chainID := range identity.ChainIDs(diffIDs) {
		// containerd downloads nothing for a layer whose snapshot it has.
		present, err := store.HasSnapshot(ctx, chainID)
		if err != nil {
			return Plan{}, err
		}
		blob := blobs[i]
		plan.Layers[i] = Layer{Blob: blob.Digest, ChainID: chainID, Download: blob.Size, Present: present, Lazy: blob.Annotations.lazyOn(source.Snapshotter)}
	}
	if err := e.size(ctx, repo, blobs, plan.Layers); err != nil {
		logger.WithError(redact(err)).Info("sizing layers with less than the usual samples")
	}
	return plan, nil
}

func (e *Estimator) size(ctx context.Context, repo *repository, blobs []descriptor, layers []Layer) error {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	var probes errgroup.Group
	probes.SetLimit(parallelReads)
	ranges := repo.ranges()
	for i, blob := range blobs {
		layer := &layers[i]
		if layer.Present {
			continue
		}
		key := layerKey{repo.spec.Locator, blob.Digest, blob.Size, blob.Annotations.declaredSize(), codecOf(blob.MediaType)}
		if cached, found := e.sizes.Get(key); found {
			layer.setSize(cached.(layerSize))
			continue
		}
		probes.Go(func() error {
			seen, err := probe(ctx, ranges(blob.Digest), blob)
			size := seen.layerSize()
			layer.setSize(size)
			layer.Assumed = err != nil && !seen.isExact()
			if err == nil {
				e.sizes.Add(key, size)
			}
			return err
		})
	}
	return probes.Wait()
}
