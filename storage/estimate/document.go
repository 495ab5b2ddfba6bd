package estimate

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"

	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/platforms"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

// The types in this file replace the types of the OCI image specification. They have only the fields that are
// needed, and no maps. Decoded into the OCI types, a few megabytes of "{}," would take hundreds of megabytes.

// maxEntries limits the length of each list in a document, such as the manifests of an index or the layers of
// an image. It is twice the number of layers that overlayfs can stack.
const maxEntries = 1000

// document is an image index, a manifest or an image config.
type document struct {
	Manifests boundedList[descriptor] `json:"manifests"`
	// Config is the descriptor of a manifest's config. An image config also has a "config"
	// key, whose value is not used.
	Config descriptor              `json:"config"`
	Layers boundedList[descriptor] `json:"layers"`
	RootFS struct {
		DiffIDs boundedList[digest.Digest] `json:"diff_ids"`
	} `json:"rootfs"`
}

// mayDownloadMore reports whether containerd may download more for the document than the layers of one image.
// It also downloads the blobs of an artifact. From version 2.1, it downloads every manifest that matches the
// platform, for example both a gzip variant and a zstd variant.
func (d document) mayDownloadMore() bool {
	thisPlatform := platforms.Ordered(platforms.DefaultSpec())
	variants := 0
	for _, manifest := range d.Manifests {
		if manifest.Platform == nil || thisPlatform.Match(manifest.Platform.toOCI()) {
			variants++
		}
	}
	return variants > 1 || slices.ContainsFunc(d.Layers, isNotLayer)
}

func isNotLayer(blob descriptor) bool {
	return !images.IsLayerType(blob.MediaType)
}

type descriptor struct {
	MediaType   string        `json:"mediaType"`
	Digest      digest.Digest `json:"digest"`
	Size        int64         `json:"size"`
	Platform    *platform     `json:"platform"`
	Annotations annotations   `json:"annotations"`
}

// descriptorFromOCI copies the media type, the digest and the size of an OCI descriptor.
func descriptorFromOCI(desc ocispec.Descriptor) descriptor {
	return descriptor{MediaType: desc.MediaType, Digest: desc.Digest, Size: desc.Size}
}

type platform struct {
	OS           string `json:"os"`
	Architecture string `json:"architecture"`
	Variant      string `json:"variant"`
	// Features mark special variants of an image, such as EROFS. containerd skips such a variant
	// unless it is configured for it.
	Features boundedList[string] `json:"os.features"`
}

func (p platform) toOCI() ocispec.Platform {
	return ocispec.Platform{OS: p.OS, Architecture: p.Architecture, Variant: p.Variant, OSFeatures: p.Features}
}

// annotations are the annotations of a layer that affect its estimate.
type annotations struct {
	// These annotations state the unpacked size.
	StargzSize string `json:"io.containers.estargz.uncompressed-size"`
	UmociSize  string `json:"ci.umo.uncompressed_blob_size"`

	// These annotations mark formats that a snapshotter can mount without downloading the layer.
	StargzIndex  string `json:"containerd.io/snapshot/stargz/toc.digest"`
	ChunkedIndex string `json:"io.containers.zstd-chunked.manifest-checksum"`
	Nydus        string `json:"containerd.io/snapshot/nydus-blob"`
	OverlayBD    string `json:"containerd.io/snapshot/overlaybd/blob-digest"`
}

// declaredSize returns the unpacked size that stargz or umoci recorded, or 0 if there is none.
func (a annotations) declaredSize() int64 {
	for _, text := range []string{a.StargzSize, a.UmociSize} {
		size, err := strconv.ParseInt(text, 10, 64)
		if err == nil && size > 0 {
			return size
		}
	}
	return 0
}

// lazyOn reports whether the snapshotter may mount a layer with these annotations without downloading it.
func (a annotations) lazyOn(snapshotter string) bool {
	switch snapshotter {
	case "stargz":
		return a.StargzIndex != "" || a.ChunkedIndex != ""
	case "nydus":
		return a.Nydus != ""
	case "overlaybd":
		return a.OverlayBD != ""
	case "soci":
		// A SOCI index is a separate artifact, so the annotations do not show whether the layer has one.
		return true
	}
	return false
}

// boundedList is a JSON array that fails to decode if it has more than maxEntries elements.
type boundedList[T any] []T

func (b *boundedList[T]) UnmarshalJSON(data []byte) error {
	decoder := json.NewDecoder(bytes.NewReader(data))
	// Skip the opening bracket.
	if _, err := decoder.Token(); err != nil {
		return err
	}

	*b = nil
	for decoder.More() {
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
