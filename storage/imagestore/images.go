package imagestore

import (
	"context"
	"fmt"
	"slices"

	imagesapi "github.com/containerd/containerd/api/services/images/v1"
	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/containerd/errdefs"
	"github.com/containerd/errdefs/pkg/errgrpc"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"google.golang.org/grpc"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuguard/gpuguard/storage/ledger"
	"github.com/gpuguard/gpuguard/storage/reclaim"
)

// LayerLister returns the keys of the layers of an image that the node has.
type LayerLister func(ctx context.Context, root ocispec.Descriptor) ([]ledger.Key, error)

// Images lists CRI's images, with the time of each one's arrival as its last use.
func (s *Store) Images(ctx context.Context, layersOf LayerLister) ([]reclaim.Image, error) {
	listing, err := cri.NewImageServiceClient(s.conn).ListImages(ctx, &cri.ListImagesRequest{})
	if err != nil {
		return nil, err
	}
	used, err := ImagesInUse(ctx, s.conn)
	if err != nil {
		return nil, err
	}
	mounted, err := s.mountedLayers(ctx)
	if err != nil {
		return nil, err
	}
	var images []reclaim.Image
	for _, listed := range listing.GetImages() {
		reply, err := imagesapi.NewImagesClient(s.conn).Get(withCRINamespace(ctx), &imagesapi.GetImageRequest{Name: listed.GetId()})
		if errdefs.IsNotFound(errgrpc.ToNative(err)) {
			continue
		} else if err != nil {
			return nil, fmt.Errorf("image %s: %w", listed.GetId(), err)
		}
		target := reply.GetImage().GetTarget()
		// With no layers to its name, an image that cannot be read is never removed.
		layers, _ := layersOf(ctx, ocispec.Descriptor{MediaType: target.GetMediaType(), Digest: digest.Digest(target.GetDigest()), Size: target.GetSize()})
		image := reclaim.Image{
			ID: listed.GetId(), Names: slices.Concat(listed.GetRepoTags(), listed.GetRepoDigests()), Pinned: listed.GetPinned(),
			Layers: layers, LastUsed: reply.GetImage().GetUpdatedAt().AsTime(),
		}
		image.InUse = used[image.ID] || slices.ContainsFunc(image.Names, func(name string) bool { return used[name] }) ||
			len(layers) > 0 && mounted[layers[len(layers)-1].Digest]
		images = append(images, image)
	}
	return images, ctx.Err()
}

// ImagesInUse returns the IDs and references by which containers, ended ones too, name their images.
func ImagesInUse(ctx context.Context, conn *grpc.ClientConn) (map[string]bool, error) {
	listing, err := cri.NewRuntimeServiceClient(conn).ListContainers(ctx, &cri.ListContainersRequest{})
	used := map[string]bool{}
	for _, container := range listing.GetContainers() {
		used[container.GetImageRef()], used[container.GetImageId()], used[container.GetImage().GetImage()] = true, true, true
	}
	delete(used, "")
	return used, err
}

// mountedLayers finds the images of sandboxes and image volumes too, which CRI does not list.
func (s *Store) mountedLayers(ctx context.Context) (map[string]bool, error) {
	mounted := map[string]bool{}
	err := s.snapshots.Walk(withCRINamespace(ctx), func(_ context.Context, info snapshots.Info) error {
		if _, extracting := unpackingChainID(info); !extracting {
			mounted[info.Parent] = true
		}
		return nil
	}, "kind==active", "kind==view")
	return mounted, ignoreNotFound(err)
}

// RemoveImage returns when the image's space is free.
func (s *Store) RemoveImage(ctx context.Context, id string) error {
	_, err := cri.NewImageServiceClient(s.conn).RemoveImage(ctx, &cri.RemoveImageRequest{Image: &cri.ImageSpec{Image: id}})
	return err
}
