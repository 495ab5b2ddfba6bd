// Package estimate works out what a pull will write, without downloading the image.
package estimate

import (
	"context"
	"fmt"
	"slices"

	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/log"
	"github.com/containerd/platforms"
	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/identity"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/errgroup"
)

const (
	// maxLayers is twice what overlayfs can stack.
	maxLayers = 1000
	// maxLayerSize caps a claimed size, so that no sum of them overflows.
	maxLayerSize = 1 << 48
	// parallelProbes bounds the requests that one estimate has open.
	parallelProbes = 8
)

// Layer is the cost of a layer that is not yet unpacked on the node.
type Layer struct {
	Blob    digest.Digest
	ChainID digest.Digest
	// Download is the blob's size. It stays on disk beside the snapshot at
	// least until the pull has ended.
	Download int64
	Snapshot Footprint
	// Assumed is set if the registry would not serve the parts that Snapshot is measured from.
	Assumed bool
}

// Store is what the node already has.
type Store interface {
	HasSnapshot(ctx context.Context, chainID digest.Digest) (bool, error)
	// ReadBlob returns a manifest or a config, or fails if it is not there.
	ReadBlob(ctx context.Context, desc ocispec.Descriptor) ([]byte, error)
}

// Image returns the layers that a pull for this machine's platform would add.
func Image(ctx context.Context, source Source, store Store) ([]Layer, error) {
	repo, err := openRepository(ctx, source, store)
	if err != nil {
		return nil, err
	}
	manifest, err := images.Manifest(ctx, repo, repo.root, platforms.Default())
	if err != nil {
		return nil, fmt.Errorf("read the manifest: %w", err)
	}
	if len(manifest.Layers) > maxLayers {
		return nil, fmt.Errorf("the image has %d layers, over the limit of %d", len(manifest.Layers), maxLayers)
	}
	diffIDs, err := images.RootFS(ctx, repo, manifest.Config)
	if err != nil {
		return nil, fmt.Errorf("read the config: %w", err)
	}
	blobs := slices.DeleteFunc(manifest.Layers, func(d ocispec.Descriptor) bool { return !images.IsLayerType(d.MediaType) })
	if len(blobs) != len(diffIDs) {
		return nil, fmt.Errorf("the manifest has %d layers and the config %d", len(blobs), len(diffIDs))
	}

	var layers []Layer
	var missing []ocispec.Descriptor
	for i, chainID := range identity.ChainIDs(diffIDs) {
		if err := blobs[i].Digest.Validate(); err != nil || blobs[i].Size < 0 {
			return nil, fmt.Errorf("layer %d has a bad digest or size", i+1)
		}
		// containerd downloads nothing for a layer whose snapshot it has.
		present, err := store.HasSnapshot(ctx, chainID)
		if err != nil {
			return nil, err
		}
		if !present {
			blobs[i].Size = min(blobs[i].Size, maxLayerSize)
			missing = append(missing, blobs[i])
			layers = append(layers, Layer{Blob: blobs[i].Digest, ChainID: chainID, Download: blobs[i].Size})
		}
	}

	var probes errgroup.Group
	probes.SetLimit(parallelProbes)
	for i, blob := range missing {
		probes.Go(func() error {
			seen, err := probe(ctx, repo, blob)
			if err != nil {
				log.G(ctx).WithError(err).WithField("layer", blob.Digest).Info("sizing a layer by a typical ratio")
			}
			layers[i].Snapshot, layers[i].Assumed = seen.footprint(), err != nil
			return nil
		})
	}
	return layers, probes.Wait()
}
