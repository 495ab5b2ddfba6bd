// Package registry serves locally built images on loopback, and counts the
// bytes that leave it.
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

	ggcr "github.com/google/go-containerregistry/pkg/registry"
	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/specs-go"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

// Registry is an OCI registry in memory.
type Registry struct {
	server  *httptest.Server
	backend http.Handler

	mu     sync.Mutex
	served map[digest.Digest]int64
	wrap   func(http.Handler) http.Handler
}

// Start serves an empty registry.
func Start() *Registry {
	r := &Registry{backend: ggcr.New(ggcr.Logger(log.New(io.Discard, "", 0))), served: map[digest.Digest]int64{}}
	r.server = httptest.NewServer(http.HandlerFunc(r.serve))
	return r
}

// Close stops the server.
func (r *Registry) Close() { r.server.Close() }

// Host returns the address and port.
func (r *Registry) Host() string { return r.server.Listener.Addr().String() }

// Intercept puts a handler in front of the registry; nil removes it.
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

func (r *Registry) serve(w http.ResponseWriter, request *http.Request) {
	r.mu.Lock()
	handler := r.backend
	if r.wrap != nil {
		handler = r.wrap(handler)
	}
	r.mu.Unlock()
	handler.ServeHTTP(countingWriter{w, r, digest.Digest(path.Base(request.URL.Path))}, request)
}

type countingWriter struct {
	http.ResponseWriter

	registry *Registry
	blob     digest.Digest
}

func (w countingWriter) Write(p []byte) (int, error) {
	n, err := w.ResponseWriter.Write(p)
	w.registry.mu.Lock()
	defer w.registry.mu.Unlock()
	w.registry.served[w.blob] += int64(n)
	return n, err
}

// Push stores an image under the tag "latest".
func (r *Registry) Push(name string, config ocispec.ImageConfig, layers ...Layer) error {
	image := ocispec.Image{
		Platform: ocispec.Platform{OS: "linux", Architecture: runtime.GOARCH},
		Config:   config,
		RootFS:   ocispec.RootFS{Type: "layers"},
	}
	manifest := ocispec.Manifest{Versioned: specs.Versioned{SchemaVersion: 2}, MediaType: ocispec.MediaTypeImageManifest}
	for _, layer := range layers {
		if err := r.pushBlob(name, layer.Digest, layer.data); err != nil {
			return err
		}
		image.RootFS.DiffIDs = append(image.RootFS.DiffIDs, layer.DiffID)
		manifest.Layers = append(manifest.Layers, layer.Descriptor)
	}
	configJSON, err := json.Marshal(image)
	if err != nil {
		return err
	}
	manifest.Config = describe(ocispec.MediaTypeImageConfig, configJSON)
	if err := r.pushBlob(name, manifest.Config.Digest, configJSON); err != nil {
		return err
	}
	manifestJSON, err := json.Marshal(manifest)
	if err != nil {
		return err
	}
	return r.upload(http.MethodPut, "/v2/"+name+"/manifests/latest", manifest.MediaType, manifestJSON)
}

func (r *Registry) pushBlob(name string, blob digest.Digest, data []byte) error {
	return r.upload(http.MethodPost, "/v2/"+name+"/blobs/uploads/?digest="+blob.String(), "application/octet-stream", data)
}

func (r *Registry) upload(method, target, mediaType string, data []byte) error {
	request, reply := httptest.NewRequest(method, target, bytes.NewReader(data)), httptest.NewRecorder()
	request.Header.Set("Content-Type", mediaType)
	if r.backend.ServeHTTP(reply, request); reply.Code != http.StatusCreated {
		return fmt.Errorf("%s %s: status %d: %s", method, target, reply.Code, reply.Body)
	}
	return nil
}

func describe(mediaType string, data []byte) ocispec.Descriptor {
	return ocispec.Descriptor{MediaType: mediaType, Digest: digest.FromBytes(data), Size: int64(len(data))}
}
