// Package estimate predicts how much a pull will write to disk, without downloading the image.
//
// The manifest gives the compressed size of each layer. To find the unpacked size, the package
// uses HTTP range requests to read up to three kinds of sample from the layer's blob:
//
//   - The head is the start of the blob. It is the only part whose tar entries can be listed.
//   - A stretch is a short range from anywhere in the blob. It shows the compression ratio at that position.
//   - The trailer is the last field of a gzip blob. It holds the unpacked size modulo 4 GiB.
//
// The publisher of an image controls every byte that is parsed here, so all sizes, memory use and work are limited.
package estimate

import (
	"context"
	"sync"
	"time"

	"github.com/containerd/log"
	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/identity"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"
	"k8s.io/utils/lru"
)

const (
	// probeTimeout limits the time spent sampling the layers of one image, so that a slow registry
	// delays a pull only a little.
	probeTimeout = 5 * time.Second
	// cachedLayers is the number of layer sizes that an Estimator remembers.
	cachedLayers = 4096
)

// Layer is the estimated disk usage of one layer of an image.
type Layer struct {
	Blob    digest.Digest `json:"blob"`
	ChainID digest.Digest `json:"chainID"`
	// Download is the size of the compressed blob. The blob stays on disk, in addition to the
	// snapshot, at least until the pull has ended.
	Download int64 `json:"download"`
	// Snapshot is the likely size of the unpacked layer.
	Snapshot Footprint `json:"snapshot"`
	// Least is the lower bound of the size of the unpacked layer.
	Least Footprint `json:"least"`
	Basis Basis     `json:"basis,omitempty"`
	// Assumed is set if the registry did not serve the samples that are needed to estimate Snapshot.
	Assumed bool `json:"assumed"`
	// Present is set if the node already has the layer's snapshot, so that the pull writes nothing for the layer.
	Present bool `json:"present"`
	// Lazy is set if the snapshotter may mount the layer without downloading it.
	Lazy bool `json:"lazy"`
}

func (l *Layer) setSize(size layerSize) {
	l.Snapshot = size.likely
	l.Least = size.least
	l.Basis = size.basis
}

// Plan describes the image that a name resolves to at the time of the estimate.
type Plan struct {
	// Digest is the digest of the index or manifest that the name resolves to.
	Digest digest.Digest `json:"digest"`
	Layers []Layer       `json:"layers"`
	// Partial is set if the pull may download more than Layers.
	Partial bool `json:"partial,omitempty"`
}

// Store gives access to the blobs and snapshots that the node already has.
type Store interface {
	// HasSnapshot reports whether the node has the snapshot with the given chain ID.
	HasSnapshot(ctx context.Context, chainID digest.Digest) (bool, error)
	// ReadBlob returns an index, a manifest or a config. It fails if the node does not have the blob.
	ReadBlob(ctx context.Context, desc ocispec.Descriptor) ([]byte, error)
}

// BlobWriter is an optional interface of a [Store]. It saves the indexes, manifests and configs that
// an estimate has fetched, so that neither the pull nor the next estimate fetches them again.
type BlobWriter interface {
	WriteBlob(ctx context.Context, desc ocispec.Descriptor, data []byte) error
}

// Estimator estimates the sizes of images. It caches the size of each layer that it has sampled, and
// limits the memory that concurrent estimates use for samples. It is safe for concurrent use.
type Estimator struct {
	// sizes maps a layerKey to a layerSize.
	sizes *lru.Cache

	// sharedReadSlots is a semaphore for range requests. Every estimate has one slot of its own, and takes any
	// further slots from here. The shared slots limit the memory for samples, and the private slot ensures that a
	// slow registry cannot block an estimate for another registry.
	//
	// A slot is held across the HTTP request and the decoding of the response. It is taken before decodeMu.
	sharedReadSlots chan struct{}

	// largeDocuments limits the total size of the large documents that are being read at one time.
	// A share is held while one document is read from the store or the registry, and decoded.
	// No other lock of this package is held or taken during that time.
	largeDocuments *semaphore.Weighted

	// decodeMu guards no fields. It is held while one sample is decompressed, so that concurrent estimates use
	// the memory of only one decoder. That is CPU work, with no I/O. No other lock of this package is taken
	// while decodeMu is held.
	decodeMu sync.Mutex
}

// layerKey identifies a layer in the cache of sizes. The digest alone is not enough, because samples cannot
// be verified against a digest: one repository could then set the size of a layer in another repository.
type layerKey struct {
	repository   string
	blob         digest.Digest
	size         int64
	declaredSize int64
	codec        *codec
}

// New returns an Estimator with an empty cache.
func New() *Estimator {
	return &Estimator{
		sizes:           lru.New(cachedLayers),
		sharedReadSlots: make(chan struct{}, parallelReads-1),
		largeDocuments:  semaphore.NewWeighted(maxDocumentSize),
	}
}

// LocalLayers returns the layers, without their unpacked sizes, of an image whose manifest and config are in the store.
// It does not contact a registry.
func (e *Estimator) LocalLayers(ctx context.Context, root ocispec.Descriptor, store Store) ([]Layer, error) {
	repo := &repository{store: store, largeDocuments: e.largeDocuments}
	blobs, diffIDs, err := readLayers(ctx, repo.readDocument, descriptorFromOCI(root))
	if err != nil {
		return nil, err
	}

	layers := make([]Layer, len(blobs))
	for i, chainID := range identity.ChainIDs(diffIDs) {
		layers[i] = Layer{Blob: blobs[i].Digest, ChainID: chainID, Download: blobs[i].Size}
	}
	return layers, nil
}

// Plan resolves an image and estimates each of its layers for this machine's platform.
func (e *Estimator) Plan(ctx context.Context, source Source, store Store) (_ Plan, err error) {
	logger := log.G(ctx)
	ctx = withoutLog(ctx)
	defer func() { err = redact(err) }()

	repo := &repository{store: store, largeDocuments: e.largeDocuments}
	defer repo.close()
	if err := repo.open(ctx, source); err != nil {
		return Plan{}, err
	}

	partial := false
	readDocument := func(ctx context.Context, desc descriptor) (document, error) {
		doc, err := repo.readDocument(ctx, desc)
		partial = partial || doc.mayDownloadMore()
		return doc, err
	}
	blobs, diffIDs, err := readLayers(ctx, readDocument, repo.root)
	if err != nil {
		return Plan{}, err
	}

	layers := make([]Layer, len(blobs))
	for i, chainID := range identity.ChainIDs(diffIDs) {
		// containerd does not download a layer whose snapshot already exists.
		present, err := store.HasSnapshot(ctx, chainID)
		if err != nil {
			return Plan{}, err
		}
		blob := blobs[i]
		layers[i] = Layer{
			Blob:     blob.Digest,
			ChainID:  chainID,
			Download: blob.Size,
			Present:  present,
			Lazy:     blob.Annotations.lazyOn(source.Snapshotter),
		}
	}

	if err := e.sizeLayers(ctx, repo, blobs, layers); err != nil {
		logger.WithError(redact(err)).Info("cannot sample all layers; estimating their sizes from fewer samples than usual")
	}
	return Plan{Digest: repo.root.Digest, Layers: layers, Partial: partial}, nil
}

// sizeLayers sets the unpacked size of every layer that the node does not have. It does so even if it
// returns an error, from the samples that it could read.
func (e *Estimator) sizeLayers(ctx context.Context, repo *repository, blobs []descriptor, layers []Layer) error {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()

	var probes errgroup.Group
	probes.SetLimit(parallelReads)
	slots := newReadSlots(e.sharedReadSlots)
	for i, blob := range blobs {
		layer := &layers[i]
		if layer.Present {
			continue
		}

		key := layerKey{
			repository:   repo.spec.Locator,
			blob:         blob.Digest,
			size:         blob.Size,
			declaredSize: blob.Annotations.declaredSize(),
			codec:        codecOf(blob.MediaType),
		}
		if cached, found := e.sizes.Get(key); found {
			layer.setSize(cached.(layerSize))
			continue
		}

		probes.Go(func() error {
			observed, err := e.probe(ctx, repo.rangeReader(blob.Digest, slots), blob)
			size := observed.layerSize()
			layer.setSize(size)
			layer.Assumed = err != nil && !observed.isExact()
			if err != nil {
				return err
			}
			e.sizes.Add(key, size)
			return nil
		})
	}
	return probes.Wait()
}
