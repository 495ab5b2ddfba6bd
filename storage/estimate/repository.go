package estimate

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"path"
	"strings"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/remotes"
	"github.com/containerd/containerd/v2/core/remotes/docker"
	"github.com/containerd/containerd/v2/pkg/reference"
	distribution "github.com/distribution/reference"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/gpuguard/gpuguard/internal/version"
)

// maxDocumentSize bounds an index, a manifest or a config.
const maxDocumentSize = 8 << 20

// repository is one image's repository, reached as containerd would reach it.
type repository struct {
	spec    reference.Spec
	hosts   []docker.RegistryHost
	fetcher remotes.Fetcher
	store   Store
	// root is the index or manifest that the name resolves to.
	root ocispec.Descriptor
}

func openRepository(ctx context.Context, source Source, store Store) (*repository, error) {
	named, err := distribution.ParseDockerRef(source.Image)
	if err != nil {
		return nil, err
	}
	repo := &repository{store: store}
	if repo.spec, err = reference.Parse(named.String()); err != nil {
		return nil, err
	}
	if repo.hosts, err = source.hosts(ctx)(repo.spec.Hostname()); err != nil {
		return nil, err
	}
	// One set of hosts for every request, so that a token is fetched once.
	resolver := docker.NewResolver(docker.ResolverOptions{Hosts: func(string) ([]docker.RegistryHost, error) { return repo.hosts, nil }})
	name, root, err := resolver.Resolve(ctx, named.String())
	if err != nil {
		return nil, err
	}
	repo.root = root
	repo.fetcher, err = resolver.Fetcher(ctx, name)
	return repo, err
}

// ReaderAt makes the repository a [content.Provider] of small documents. It
// looks on the node first: registries count requests for manifests.
func (r *repository) ReaderAt(ctx context.Context, desc ocispec.Descriptor) (content.ReaderAt, error) {
	if desc.Size < 0 || desc.Size > maxDocumentSize {
		return nil, fmt.Errorf("%s has %d bytes, over the limit of %d", desc.Digest, desc.Size, maxDocumentSize)
	}
	if err := desc.Digest.Validate(); err != nil {
		return nil, err
	}
	data, err := r.store.ReadBlob(ctx, desc)
	if err != nil {
		data, err = r.fetch(ctx, desc)
	}
	return document{bytes.NewReader(data)}, err
}

func (r *repository) fetch(ctx context.Context, desc ocispec.Descriptor) ([]byte, error) {
	// A descriptor can name any URL, and the gate follows none.
	desc.URLs = nil
	body, err := r.fetcher.Fetch(ctx, desc)
	if err != nil {
		return nil, err
	}
	defer body.Close()
	data, err := io.ReadAll(io.LimitReader(body, desc.Size))
	if err == nil && desc.Digest.Algorithm().FromBytes(data) != desc.Digest {
		err = fmt.Errorf("%s does not match its digest", desc.Digest)
	}
	return data, err
}

type document struct{ *bytes.Reader }

func (document) Close() error { return nil }

// readRange reads part of a blob. containerd's fetcher cannot: where a server
// ignores Range, it downloads everything up to the offset.
func (r *repository) readRange(ctx context.Context, blob ocispec.Descriptor, offset, length int64) ([]byte, error) {
	ctx, err := docker.ContextWithRepositoryScope(ctx, r.spec, false)
	if err != nil {
		return nil, err
	}
	faults := []error{errors.New("no host serves a part of the blob")}
	for _, host := range r.hosts {
		if !host.Capabilities.Has(docker.HostCapabilityPull) {
			continue
		}
		data, err := readRangeFrom(ctx, host, r.blobURL(host, blob), offset, length)
		if err == nil {
			return data, nil
		}
		faults = append(faults, fmt.Errorf("%s: %w", host.Host, err))
	}
	return nil, errors.Join(faults...)
}

func (r *repository) blobURL(host docker.RegistryHost, blob ocispec.Descriptor) string {
	registry := r.spec.Hostname()
	name := strings.TrimPrefix(r.spec.Locator, registry+"/")
	address := url.URL{Scheme: host.Scheme, Host: host.Host, Path: path.Join("/", host.Path, name, "blobs", blob.Digest.String())}
	// This tells a mirror whose image it is.
	if own, _ := docker.DefaultHost(registry); host.Host != registry && host.Host != own {
		address.RawQuery = url.Values{"ns": {registry}}.Encode()
	}
	return address.String()
}

func readRangeFrom(ctx context.Context, host docker.RegistryHost, address string, offset, length int64) ([]byte, error) {
	// Not every registry takes an open or a suffix range.
	span := fmt.Sprintf("%d-%d", offset, offset+length-1)
	response, err := get(ctx, host, address, span)
	if err == nil && response.StatusCode == http.StatusUnauthorized {
		err = errors.Join(host.Authorizer.AddResponses(ctx, []*http.Response{response}), response.Body.Close())
		if err == nil {
			response, err = get(ctx, host, address, span)
		}
	}
	// A redirect's URL can hold a signature, which must stay out of the log.
	if failed, ok := errors.AsType[*url.Error](err); ok {
		return nil, failed.Err
	}
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusPartialContent {
		return nil, fmt.Errorf("answered a ranged request with status %d", response.StatusCode)
	}
	data := make([]byte, length)
	_, err = io.ReadFull(response.Body, data)
	return data, err
}

func get(ctx context.Context, host docker.RegistryHost, address, span string) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, address, nil)
	if err != nil {
		return nil, err
	}
	if host.Header != nil {
		request.Header = host.Header.Clone()
	}
	request.Header.Set("User-Agent", "gpuguard/"+version.Version)
	request.Header.Set("Range", "bytes="+span)
	if err := host.Authorizer.Authorize(ctx, request); err != nil {
		return nil, err
	}
	return host.Client.Do(request)
}
