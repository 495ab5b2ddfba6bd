package estimate

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"

	"github.com/containerd/containerd/v2/core/remotes"
	"github.com/containerd/containerd/v2/core/remotes/docker"
	"github.com/containerd/containerd/v2/pkg/reference"
	distribution "github.com/distribution/reference"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/semaphore"
)

const (
	// maxDocumentSize limits the size of an index, a manifest or a config.
	maxDocumentSize = 8 << 20
	// usualDocumentSize is larger than the documents of real images. A document above this size counts
	// against Estimator.largeDocuments, and is not saved in the store.
	usualDocumentSize = 256 << 10
)

// repository is a client for the repository of one image. It uses the same hosts and credentials as containerd would.
type repository struct {
	// largeDocuments belongs to the [Estimator].
	largeDocuments *semaphore.Weighted

	spec    reference.Spec
	hosts   []docker.RegistryHost
	clients []*http.Client
	// fetcher is nil if documents are read only from the store.
	fetcher remotes.Fetcher
	store   Store
	// root is the index or manifest that the image's name resolves to.
	root descriptor
}

// Normalize returns the fully qualified name of an image, as containerd uses it.
func Normalize(image string) (string, error) {
	named, err := distribution.ParseDockerRef(image)
	if err != nil {
		return "", fmt.Errorf("%q is not an image's name: %w", image, err)
	}
	return named.String(), nil
}

// open configures the registry's hosts, and resolves the image's name unless source.Root is set.
// The name is resolved with a HEAD request, which registries do not count against their pull limits.
func (r *repository) open(ctx context.Context, source Source) error {
	name, err := Normalize(source.Image)
	if err != nil {
		return err
	}
	r.spec, err = reference.Parse(name)
	if err != nil {
		return err
	}

	hostsFor := source.hosts(ctx, func(client *http.Client) {
		r.clients = append(r.clients, client)
	})
	r.hosts, err = hostsFor(r.spec.Hostname())
	if err != nil {
		return err
	}
	// All requests use the same hosts, and so the same authorizers, so that a bearer token is fetched only once.
	resolver := docker.NewResolver(docker.ResolverOptions{
		Hosts: func(string) ([]docker.RegistryHost, error) { return r.hosts, nil },
	})

	root := source.Root
	if root.Digest == "" {
		_, root, err = resolver.Resolve(ctx, name)
		if err != nil {
			return err
		}
	}
	r.root = descriptorFromOCI(root)
	r.fetcher, err = resolver.Fetcher(ctx, name)
	return err
}

func (r *repository) close() {
	for _, client := range r.clients {
		client.CloseIdleConnections()
	}
}

// readDocument reads and decodes an index, a manifest or a config.
func (r *repository) readDocument(ctx context.Context, desc descriptor) (document, error) {
	if desc.Size < 0 || desc.Size > maxDocumentSize {
		return document{}, fmt.Errorf("it has %d bytes, over the limit of %d", desc.Size, maxDocumentSize)
	}
	if err := desc.Digest.Validate(); err != nil {
		return document{}, err
	}
	if desc.Size > usualDocumentSize {
		if err := r.largeDocuments.Acquire(ctx, desc.Size); err != nil {
			return document{}, err
		}
		defer r.largeDocuments.Release(desc.Size)
	}

	// The URLs field stays empty on purpose: an image can put any URL there, and the gate must not request it.
	data, err := r.readBlob(ctx, ocispec.Descriptor{MediaType: desc.MediaType, Digest: desc.Digest, Size: desc.Size})
	if err != nil {
		return document{}, err
	}
	var doc document
	err = json.Unmarshal(data, &doc)
	return doc, err
}

// readBlob returns a blob from the node's store, or else fetches it from the registry and saves it in the store.
// It avoids the registry where it can, because registries count manifest requests against their pull limits.
func (r *repository) readBlob(ctx context.Context, desc ocispec.Descriptor) ([]byte, error) {
	data, err := r.store.ReadBlob(ctx, desc)
	if err == nil {
		return data, nil
	}
	if r.fetcher == nil {
		return nil, err
	}

	data, err = r.fetch(ctx, desc)
	if err != nil {
		return nil, err
	}
	if writer, ok := r.store.(BlobWriter); ok && desc.Size <= usualDocumentSize {
		// If the write fails, containerd only has to fetch the blob again.
		_ = writer.WriteBlob(ctx, desc, data)
	}
	return data, nil
}

// fetch downloads a blob and verifies its digest.
func (r *repository) fetch(ctx context.Context, desc ocispec.Descriptor) ([]byte, error) {
	body, err := r.fetcher.Fetch(ctx, desc)
	if err != nil {
		return nil, err
	}
	defer body.Close()

	data := make([]byte, desc.Size)
	if _, err := io.ReadFull(body, data); err != nil {
		return nil, err
	}
	if desc.Digest.Algorithm().FromBytes(data) != desc.Digest {
		return nil, fmt.Errorf("%s does not match its digest", desc.Digest)
	}
	return data, nil
}
