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
	// maxDocumentSize bounds an index, a manifest or a config.
	maxDocumentSize = 8 << 20
	// Real documents are under usualDocumentSize. Larger ones share a bound on memory, and are not kept.
	usualDocumentSize = 256 << 10
)

var largeDocuments = semaphore.NewWeighted(maxDocumentSize)

// repository is one image's repository, reached as containerd would reach it.
type repository struct {
	spec    reference.Spec
	hosts   []docker.RegistryHost
	clients []*http.Client
	// fetcher is nil if only the store is to be read.
	fetcher remotes.Fetcher
	store   Store
	// root is the index or manifest that the name resolves to.
	root descriptor
}

// Normalize returns an image's name in full, as containerd uses it.
func Normalize(image string) (string, error) {
	named, err := distribution.ParseDockerRef(image)
	if err != nil {
		return "", fmt.Errorf("%q is not an image's name: %w", image, err)
	}
	return named.String(), nil
}

// open resolves the name, with a request that registries do not count.
func (r *repository) open(ctx context.Context, source Source) error {
	name, err := Normalize(source.Image)
	if err != nil {
		return err
	}
	if r.spec, err = reference.Parse(name); err != nil {
		return err
	}
	if r.hosts, err = source.hosts(ctx, func(client *http.Client) { r.clients = append(r.clients, client) })(r.spec.Hostname()); err != nil {
		return err
	}
	// One set of hosts for every request, so that a token is fetched once.
	resolver := docker.NewResolver(docker.ResolverOptions{Hosts: func(string) ([]docker.RegistryHost, error) { return r.hosts, nil }})
	root := source.Root
	if root.Digest == "" {
		if _, root, err = resolver.Resolve(ctx, name); err != nil {
			return err
		}
	}
	r.root = descriptor{MediaType: root.MediaType, Digest: root.Digest, Size: root.Size}
	r.fetcher, err = resolver.Fetcher(ctx, name)
	return err
}

func (r *repository) close() {
	for _, client := range r.clients {
		client.CloseIdleConnections()
	}
}

// readDocument looks on the node first, and leaves there what it had to fetch:
// registries count requests for manifests.
func (r *repository) readDocument(ctx context.Context, d descriptor) (doc document, err error) {
	if d.Size < 0 || d.Size > maxDocumentSize {
		return doc, fmt.Errorf("it has %d bytes, over the limit of %d", d.Size, maxDocumentSize)
	}
	if err := d.Digest.Validate(); err != nil {
		return doc, err
	}
	if d.Size > usualDocumentSize {
		if err := largeDocuments.Acquire(ctx, d.Size); err != nil {
			return doc, err
		}
		defer largeDocuments.Release(d.Size)
	}
	// A descriptor can name any URL, and the gate follows none.
	desc := ocispec.Descriptor{MediaType: d.MediaType, Digest: d.Digest, Size: d.Size}
	data, err := r.store.ReadBlob(ctx, desc)
	if err != nil && r.fetcher == nil {
		return doc, err
	} else if err != nil {
		if data, err = r.fetch(ctx, desc); err != nil {
			return doc, err
		}
		if keeper, ok := r.store.(BlobWriter); ok && d.Size <= usualDocumentSize {
			// At worst containerd fetches it again.
			_ = keeper.WriteBlob(ctx, desc, data)
		}
	}
	err = json.Unmarshal(data, &doc)
	return doc, err
}

func (r *repository) fetch(ctx context.Context, desc ocispec.Descriptor) ([]byte, error) {
	body, err := r.fetcher.Fetch(ctx, desc)
	if err != nil {
		return nil, err
	}
	defer body.Close()
	data := make([]byte, desc.Size)
	if _, err = io.ReadFull(body, data); err == nil && desc.Digest.Algorithm().FromBytes(data) != desc.Digest {
		err = fmt.Errorf("%s does not match its digest", desc.Digest)
	}
	return data, err
}
