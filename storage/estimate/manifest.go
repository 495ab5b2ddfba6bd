package estimate

import (
	"context"
	"fmt"
	"slices"

	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/platforms"
	"github.com/opencontainers/go-digest"
)

const (
	// maxIndexDepth limits how deeply indexes can be nested.
	maxIndexDepth = 4
	// maxLayerSize caps every size that an image claims for a layer, so that the sum of an
	// image's layers cannot overflow.
	maxLayerSize = 1 << 48
)

type documentReader func(context.Context, descriptor) (document, error)

// readLayers returns the layers of an image for this machine's platform, and the diff ID of each layer.
// A diff ID is the digest of the layer's unpacked tar stream.
func readLayers(ctx context.Context, read documentReader, root descriptor) ([]descriptor, []digest.Digest, error) {
	manifestDesc, err := findManifest(ctx, read, root)
	if err != nil {
		return nil, nil, err
	}
	manifest, err := read(ctx, manifestDesc)
	if err != nil {
		return nil, nil, fmt.Errorf("read the manifest: %w", err)
	}
	config, err := read(ctx, manifest.Config)
	if err != nil {
		return nil, nil, fmt.Errorf("read the config: %w", err)
	}

	layers := slices.DeleteFunc(manifest.Layers, isNotLayer)
	diffIDs := config.RootFS.DiffIDs
	if len(layers) != len(diffIDs) {
		return nil, nil, fmt.Errorf("the manifest has %d layers, but the config has %d", len(layers), len(diffIDs))
	}
	for i := range layers {
		layer := &layers[i]
		if layer.Digest.Validate() != nil || diffIDs[i].Validate() != nil || layer.Size < 0 {
			return nil, nil, fmt.Errorf("layer %d has a bad digest or size", i+1)
		}
		layer.Size = min(layer.Size, maxLayerSize)
	}
	return layers, diffIDs, nil
}

// findManifest follows indexes from desc to the manifest for this machine's platform.
func findManifest(ctx context.Context, read documentReader, desc descriptor) (descriptor, error) {
	for depth := 0; images.IsIndexType(desc.MediaType); depth++ {
		if depth == maxIndexDepth {
			return descriptor{}, fmt.Errorf("the indexes are nested past the limit of %d", maxIndexDepth)
		}
		index, err := read(ctx, desc)
		if err != nil {
			return descriptor{}, fmt.Errorf("read the index: %w", err)
		}
		desc, err = choosePlatform(index.Manifests, platforms.Default())
		if err != nil {
			return descriptor{}, err
		}
	}
	if !images.IsManifestType(desc.MediaType) {
		return descriptor{}, fmt.Errorf("%q is not the media type of an image manifest", desc.MediaType)
	}
	return desc, nil
}

// choosePlatform selects an entry of an index as containerd does. It prefers the closest match for the
// platform. If no entry matches, it returns the first entry that has no platform.
func choosePlatform(manifests []descriptor, wanted platforms.MatchComparer) (descriptor, error) {
	var best *descriptor
	for i := range manifests {
		candidate := &manifests[i]
		if candidate.Platform != nil && !wanted.Match(candidate.Platform.toOCI()) {
			continue
		}
		if best == nil || isBetterMatch(wanted, candidate.Platform, best.Platform) {
			best = candidate
		}
	}
	if best == nil {
		return descriptor{}, fmt.Errorf("the image has no manifest for %s", platforms.DefaultString())
	}
	return *best, nil
}

// isBetterMatch reports whether candidate is closer than best to the wanted platform. Any platform is better than nil.
func isBetterMatch(wanted platforms.MatchComparer, candidate, best *platform) bool {
	if candidate == nil {
		return false
	}
	return best == nil || wanted.Less(candidate.toOCI(), best.toOCI())
}
