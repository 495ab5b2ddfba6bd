// Package registry serves locally built images on a loopback address, and
// counts the bytes that it sends.
package registry

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"path"
	"runtime"
	"sync"

	"github.com/containerd/containerd/v2/core/images"
	ggcr "github.com/google/go-containerregistry/pkg/registry"
	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/specs-go"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

// Registry is an OCI registry that keeps its images in memory.
type Registry struct {
	server  *httptest.Server
	backend http.Handler

	// mu guards the fields below. It is held while wrap builds a handler, but not while that handler serves a request.
	// The registry takes no other lock while it is held.
	mu sync.Mutex
	// served is the number of bytes that have been sent of each blob.
	served map[digest.Digest]int64
	// manifestGets counts GET requests for manifests, which are what Docker Hub's rate limit counts.
	manifestGets int
	// wrap is the middleware that Intercept has set, or nil.
	wrap func(http.Handler) http.Handler
}

// Start starts an empty registry.
func Start() *Registry {
	r := &Registry{
		backend: ggcr.New(ggcr.Logger(log.New(io.Discard, "", 0))),
		served:  map[digest.Digest]int64{},
	}
	r.server = httptest.NewServer(r)
	return r
}

// Close stops the server.
func (r *Registry) Close() { r.server.Close() }

// Host returns the registry's address, as host:port.
func (r *Registry) Host() string { return r.server.Listener.Addr().String() }

// Intercept passes all later requests through a middleware. A nil wrap removes the middleware.
func (r *Registry) Intercept(wrap func(http.Handler) http.Handler) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.wrap = wrap
}

// Served returns how many bytes of the layers have been sent so far.
func (r *Registry) Served(layers ...Layer) (total int64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, layer := range layers {
		total += r.served[layer.Digest]
	}
	return total
}

// ManifestGets returns how many manifests have been fetched so far.
func (r *Registry) ManifestGets() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.manifestGets
}

// ServeHTTP serves a registry request. A test can use it to serve the same images from a second server, such as one with TLS.
func (r *Registry) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	isManifestGet := request.Method == http.MethodGet && path.Base(path.Dir(request.URL.Path)) == "manifests"

	r.mu.Lock()
	if isManifestGet {
		r.manifestGets++
	}
	handler := r.backend
	if r.wrap != nil {
		handler = r.wrap(handler)
	}
	r.mu.Unlock()

	blob := digest.Digest(path.Base(request.URL.Path))
	handler.ServeHTTP(countingWriter{ResponseWriter: w, registry: r, blob: blob}, request)
}

// countingWriter adds the bytes of a response to the registry's count for a blob.
type countingWriter struct {
	http.ResponseWriter

	registry *Registry
	blob     digest.Digest
}

func (w countingWriter) Write(p []byte) (int, error) {
	// Count before writing, so that the count is never less than what a client has received.
	// Afterwards, subtract the bytes that were not written.
	w.count(len(p))
	n, err := w.ResponseWriter.Write(p)
	w.count(n - len(p))
	return n, err
}

func (w countingWriter) count(n int) {
	w.registry.mu.Lock()
	defer w.registry.mu.Unlock()
	w.registry.served[w.blob] += int64(n)
}

// Push stores an image under the tag "latest".
func (r *Registry) Push(name string, config ocispec.ImageConfig, layers ...Layer) error {
	image := ocispec.Image{Platform: ocispec.Platform{OS: "linux", Architecture: runtime.GOARCH}, Config: config}
	_, err := r.PushManifest(name, "latest", OCI, image, layers...)
	return err
}

// Types holds the media types of one image format.
type Types struct {
	Index    string
	Manifest string
	Config   string
}

// The media types of the OCI format and of Docker's schema 2 format.
var (
	OCI = Types{
		Index:    ocispec.MediaTypeImageIndex,
		Manifest: ocispec.MediaTypeImageManifest,
		Config:   ocispec.MediaTypeImageConfig,
	}
	Docker = Types{
		Index:    images.MediaTypeDockerSchema2ManifestList,
		Manifest: images.MediaTypeDockerSchema2Manifest,
		Config:   images.MediaTypeDockerSchema2Config,
	}
)

// PushManifest stores an image under a tag, and returns the descriptor with which an index can list it.
func (r *Registry) PushManifest(name, tag string, types Types, image ocispec.Image, layers ...Layer) (ocispec.Descriptor, error) {
	image.RootFS.Type = "layers"
	manifest := ocispec.Manifest{Versioned: specs.Versioned{SchemaVersion: 2}, MediaType: types.Manifest}
	for _, layer := range layers {
		if err := r.pushBlob(name, layer.Digest, layer.data); err != nil {
			return ocispec.Descriptor{}, err
		}
		if images.IsLayerType(layer.MediaType) {
			image.RootFS.DiffIDs = append(image.RootFS.DiffIDs, layer.DiffID)
		}
		manifest.Layers = append(manifest.Layers, layer.Descriptor)
	}

	configJSON, err := json.Marshal(image)
	if err != nil {
		return ocispec.Descriptor{}, err
	}
	manifest.Config = describe(types.Config, configJSON)
	if err := r.pushBlob(name, manifest.Config.Digest, configJSON); err != nil {
		return ocispec.Descriptor{}, err
	}

	manifestJSON, err := json.Marshal(manifest)
	if err != nil {
		return ocispec.Descriptor{}, err
	}
	desc := describe(types.Manifest, manifestJSON)
	desc.Platform = &image.Platform
	return desc, r.PushDocument(name, tag, types.Manifest, manifestJSON)
}

// PushIndex stores an index under the tag "latest".
func (r *Registry) PushIndex(name string, types Types, manifests ...ocispec.Descriptor) error {
	index, err := json.Marshal(ocispec.Index{
		Versioned: specs.Versioned{SchemaVersion: 2},
		MediaType: types.Index,
		Manifests: manifests,
	})
	if err != nil {
		return err
	}
	return r.PushDocument(name, "latest", types.Index, index)
}

// PushDocument stores data as a manifest. The data does not have to be a valid manifest.
func (r *Registry) PushDocument(name, tag, mediaType string, data []byte) error {
	return r.upload(http.MethodPut, "/v2/"+name+"/manifests/"+tag, mediaType, data)
}

func (r *Registry) pushBlob(name string, blob digest.Digest, data []byte) error {
	return r.upload(http.MethodPost, "/v2/"+name+"/blobs/uploads/?digest="+blob.String(), "application/octet-stream", data)
}

// upload calls the backend directly, so the request is neither intercepted nor counted.
func (r *Registry) upload(method, target, mediaType string, data []byte) error {
	request := httptest.NewRequest(method, target, bytes.NewReader(data))
	request.Header.Set("Content-Type", mediaType)
	reply := httptest.NewRecorder()
	r.backend.ServeHTTP(reply, request)
	if reply.Code != http.StatusCreated {
		return fmt.Errorf("%s %s: status %d: %s", method, target, reply.Code, reply.Body)
	}
	return nil
}

func describe(mediaType string, data []byte) ocispec.Descriptor {
	return ocispec.Descriptor{MediaType: mediaType, Digest: digest.FromBytes(data), Size: int64(len(data))}
}
