package imagestore

import (
	"context"
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strings"

	imagesapi "github.com/containerd/containerd/api/services/images/v1"
	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/containerd/containerd/v2/pkg/labels"
	"github.com/containerd/errdefs"
	"github.com/containerd/errdefs/pkg/errgrpc"
	"github.com/distribution/reference"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"google.golang.org/grpc"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuguard/gpuguard/storage/ledger"
	"github.com/gpuguard/gpuguard/storage/reclaim"
)

// LayerLister returns the keys of the blobs and snapshots of an image on the node, with the topmost snapshot last.
type LayerLister func(ctx context.Context, root ocispec.Descriptor) ([]ledger.Key, error)

// Images lists the images of the CRI plugin. It sets LastUsed to the time at which containerd last updated
// the image's record, which is usually the time of the pull.
func (s *Store) Images(ctx context.Context, layersOf LayerLister) ([]reclaim.Image, error) {
	listing, err := cri.NewImageServiceClient(s.conn).ListImages(ctx, &cri.ListImagesRequest{})
	if err != nil {
		return nil, err
	}
	usedRefs, err := ImagesInUse(ctx, s.conn)
	if err != nil {
		return nil, err
	}
	mounted, err := s.mountedLayers(ctx)
	if err != nil {
		return nil, err
	}

	client := imagesapi.NewImagesClient(s.conn)
	var images []reclaim.Image
	for _, listed := range listing.GetImages() {
		response, err := client.Get(withCRINamespace(ctx), &imagesapi.GetImageRequest{Name: listed.GetId()})
		if errdefs.IsNotFound(errgrpc.ToNative(err)) {
			continue
		}
		if err != nil {
			return nil, fmt.Errorf("image %s: %w", listed.GetId(), err)
		}

		target := response.GetImage().GetTarget()
		root := ocispec.Descriptor{
			MediaType: target.GetMediaType(),
			Digest:    digest.Digest(target.GetDigest()),
			Size:      target.GetSize(),
		}
		// An image that cannot be read gets no layers. Removing it then seems to free nothing, so it is never removed.
		layers, _ := layersOf(ctx, root)

		image := reclaim.Image{
			ID:       listed.GetId(),
			Names:    slices.Concat(listed.GetRepoTags(), listed.GetRepoDigests()),
			Pinned:   listed.GetPinned(),
			Layers:   layers,
			LastUsed: response.GetImage().GetUpdatedAt().AsTime(),
		}
		image.Pulled = image.LastUsed
		// An image whose manifest cannot be read has no labels, and counts as local.
		manifest, _ := s.content.Info(withCRINamespace(ctx), root.Digest)
		image.Local = !pulledFromRegistries(image.Names, manifest.Labels)
		image.InUse = isInUse(image, usedRefs, mounted)
		images = append(images, image)
	}
	return images, ctx.Err()
}

// pulledFromRegistries reports whether an image can be pulled again under each of its names.
// containerd labels a manifest with the registries and the repositories that it was pulled from.
func pulledFromRegistries(names []string, manifestLabels map[string]string) bool {
	for _, name := range names {
		named, err := reference.ParseNamed(name)
		if err != nil {
			return false
		}
		host := (&url.URL{Host: reference.Domain(named)}).Hostname()
		repositories := strings.Split(manifestLabels[labels.LabelDistributionSource+"."+host], ",")
		if !slices.Contains(repositories, reference.Path(named)) {
			return false
		}
	}
	// An image that has lost its name to a newer image can be referred to only by its ID.
	return len(names) > 0 || slices.ContainsFunc(slices.Collect(maps.Keys(manifestLabels)), func(key string) bool {
		return strings.HasPrefix(key, labels.LabelDistributionSource+".")
	})
}

// isInUse reports whether a container refers to the image, or the image's topmost layer is mounted.
func isInUse(image reclaim.Image, usedRefs, mounted map[string]bool) bool {
	if usedRefs[image.ID] {
		return true
	}
	for _, name := range image.Names {
		if usedRefs[name] {
			return true
		}
	}
	if len(image.Layers) == 0 {
		return false
	}
	topmost := image.Layers[len(image.Layers)-1]
	return mounted[topmost.Digest]
}

// ImagesInUse returns the image IDs and references that containers use, including containers that have exited.
func ImagesInUse(ctx context.Context, conn *grpc.ClientConn) (map[string]bool, error) {
	listing, err := cri.NewRuntimeServiceClient(conn).ListContainers(ctx, &cri.ListContainersRequest{})
	if err != nil {
		return nil, err
	}

	used := map[string]bool{}
	for _, container := range listing.GetContainers() {
		used[container.GetImageRef()] = true
		used[container.GetImageId()] = true
		used[container.GetImage().GetImage()] = true
	}
	delete(used, "")
	return used, nil
}

// mountedLayers returns the chain IDs of the layers that are the parent of an active snapshot or a view, except for
// unpackings. This also finds the images of sandboxes and of image volumes, which ListContainers does not report.
func (s *Store) mountedLayers(ctx context.Context) (map[string]bool, error) {
	mounted := map[string]bool{}
	visit := func(_ context.Context, info snapshots.Info) error {
		if _, unpacking := unpackingChainID(info); !unpacking {
			mounted[info.Parent] = true
		}
		return nil
	}
	err := s.snapshots.Walk(withCRINamespace(ctx), visit, "kind==active", "kind==view")
	return mounted, ignoreNotFound(err)
}

// RemoveImage removes an image through CRI. It returns when the image's disk space has been freed.
func (s *Store) RemoveImage(ctx context.Context, id string) error {
	request := &cri.RemoveImageRequest{Image: &cri.ImageSpec{Image: id}}
	_, err := cri.NewImageServiceClient(s.conn).RemoveImage(ctx, request)
	return err
}
