package estimate

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"

	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/platforms"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

const (
	// maxEntries bounds an index's manifests, and an image's layers at twice what overlayfs can stack.
	maxEntries = 1000
	// maxIndexDepth bounds indexes within indexes.
	maxIndexDepth = 4
	// maxLayerSize caps a claimed size, so that no sum of them overflows.
	maxLayerSize = 1 << 48
)

// The types below hold only what is needed, and no maps. Decoded into the
// image specification's own, a few megabytes of "{}," take hundreds.

type descriptor struct {
	MediaType   string        `json:"mediaType"`
	Digest      digest.Digest `json:"digest"`
	Size        int64         `json:"size"`
	Platform    *platform     `json:"platform"`
	Annotations annotations   `json:"annotations"`
}

type platform struct {
	OS           string `json:"os"`
	Architecture string `json:"architecture"`
	Variant      string `json:"variant"`
	// Features mark variants, such as EROFS's, that containerd passes over unless it is set up for them.
	Features boundedList[string] `json:"os.features"`
}

func (p platform) spec() ocispec.Platform {
	return ocispec.Platform{OS: p.OS, Architecture: p.Architecture, Variant: p.Variant, OSFeatures: p.Features}
}

type annotations struct {
	StargzSize string `json:"io.containers.estargz.uncompressed-size"`
	UmociSize  string `json:"ci.umo.uncompressed_blob_size"`

	StargzIndex  string `json:"containerd.io/snapshot/stargz/toc.digest"`
	ChunkedIndex string `json:"io.containers.zstd-chunked.manifest-checksum"`
	Nydus        string `json:"containerd.io/snapshot/nydus-blob"`
	OverlayBD    string `json:"containerd.io/snapshot/overlaybd/blob-digest"`
}

// declaredSize returns the unpacked size that stargz or umoci wrote, or 0.
func (a annotations) declaredSize() int64 {
	for _, text := range []string{a.StargzSize, a.UmociSize} {
		if size, err := strconv.ParseInt(text, 10, 64); err == nil && size > 0 {
			return size
		}
	}
	return 0
}

// lazyOn reports whether a snapshotter mounts such a layer without downloading it.
func (a annotations) lazyOn(snapshotter string) bool {
	switch snapshotter {
	case "stargz":
		return a.StargzIndex != "" || a.ChunkedIndex != ""
	case "nydus":
		return a.Nydus != ""
	case "overlaybd":
		return a.OverlayBD != ""
	case "soci":
		// Its index is an artifact apart from the image.
		return true
	}
	return false
}

// bounded is a JSON array that stops at maxEntries.
type boundedList[T any] []T

func (b *boundedList[T]) UnmarshalJSON(data []byte) error {
	decoder := json.NewDecoder(bytes.NewReader(data))
	if _, err := decoder.Token(); err != nil {
		return err
	}
	for *b = nil; decoder.More(); {
		if len(*b) == maxEntries {
			return fmt.Errorf("it lists more than the limit of %d entries", maxEntries)
		}
		var entry T
		if err := decoder.Decode(&entry); err != nil {
			return err
		}
		*b = append(*b, entry)
	}
	return nil
}

// document is an index, a manifest or a config.
type document struct {
	Manifests boundedList[descriptor] `json:"manifests"`
	// Config is a descriptor in a manifest. A config has a field of this name too.
	Config descriptor              `json:"config"`
	Layers boundedList[descriptor] `json:"layers"`
	RootFS struct {
		DiffIDs boundedList[digest.Digest] `json:"diff_ids"`
	} `json:"rootfs"`
}

// hasExtras reports whether containerd may download more for a document than one image's layers: an
// artifact's blobs, or from 2.1 on every variant for the platform, such as one in gzip and one in zstd.
func (d document) mayDownloadMore() bool {
	variants, exact := 0, platforms.Ordered(platforms.DefaultSpec())
	for _, m := range d.Manifests {
		if m.Platform == nil || exact.Match(m.Platform.spec()) {
			variants++
		}
	}
	return variants > 1 || slices.ContainsFunc(d.Layers, func(blob descriptor) bool { return !images.IsLayerType(blob.MediaType) })
}

type documentReader func(context.Context, descriptor) (document, error)

// readLayers follows root to this machine's platform, and returns its layers
// with the digest of each one's tar stream.
func readLayers(ctx context.Context, read documentReader, root descriptor) ([]descriptor, []digest.Digest, error) {
	for depth := 0; images.IsIndexType(root.MediaType); depth++ {
		if depth == maxIndexDepth {
			return nil, nil, fmt.Errorf("the indexes are nested past the limit of %d", maxIndexDepth)
		}
		index, err := read(ctx, root)
		if err != nil {
			return nil, nil, fmt.Errorf("read the index: %w", err)
		}
		if root, err = choosePlatform(index.Manifests, platforms.Default()); err != nil {
			return nil, nil, err
		}
	}
	if !images.IsManifestType(root.MediaType) {
		return nil, nil, fmt.Errorf("%q is not the type of an image's manifest", root.MediaType)
	}
	manifest, err := read(ctx, root)
	if err != nil {
		return nil, nil, fmt.Errorf("read the manifest: %w", err)
	}
	config, err := read(ctx, manifest.Config)
	if err != nil {
		return nil, nil, fmt.Errorf("read the config: %w", err)
	}
	layers := slices.DeleteFunc(manifest.Layers, func(d descriptor) bool { return !images.IsLayerType(d.MediaType) })
	diffIDs := config.RootFS.DiffIDs
	if len(layers) != len(diffIDs) {
		return nil, nil, fmt.Errorf("the manifest has %d layers and the config %d", len(layers), len(diffIDs))
	}
	for i := range layers {
		if errors.Join(layers[i].Digest.Validate(), diffIDs[i].Validate()) != nil || layers[i].Size < 0 {
			return nil, nil, fmt.Errorf("layer %d has a bad digest or size", i+1)
		}
		layers[i].Size = min(layers[i].Size, maxLayerSize)
	}
	return layers, diffIDs, nil
}

// choosePlatform picks as containerd does: the closest match, and failing any, an entry with no platform.
func choosePlatform(manifests []descriptor, wanted platforms.MatchComparer) (descriptor, error) {
	var best *descriptor
	for i, m := range manifests {
		if m.Platform != nil && !wanted.Match(m.Platform.spec()) {
			continue
		}
		if best == nil || m.Platform != nil && (best.Platform == nil || wanted.Less(m.Platform.spec(), best.Platform.spec())) {
			best = &manifests[i]
		}
	}
	if best == nil {
		return descriptor{}, fmt.Errorf("the image has no manifest for %s", platforms.DefaultString())
	}
	return *best, nil
}
