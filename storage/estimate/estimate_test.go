package estimate

import (
	"bytes"
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/containerd/containerd/v2/core/images"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuguard/gpuguard/integration/registry"
)

const megabyte = 1_000_000

// fakeStore is a [Store] that has the snapshots with the given chain IDs, and no blobs.
type fakeStore map[digest.Digest]bool

func (s fakeStore) HasSnapshot(_ context.Context, chainID digest.Digest) (bool, error) {
	return s[chainID], nil
}

func (fakeStore) ReadBlob(context.Context, ocispec.Descriptor) ([]byte, error) {
	return nil, errors.New("absent")
}

func newLayer(t *testing.T, mediaType string, files ...registry.File) registry.Layer {
	t.Helper()
	layer, err := registry.NewLayer(mediaType, files...)
	require.NoError(t, err)
	return layer
}

// publish starts a registry that serves an image with the given layers. The image's name does not have the
// registry's address: the registry can be found only through a hosts.toml file in the second of the source's HostDirs.
func publish(t *testing.T, layers ...registry.Layer) (*registry.Registry, Source) {
	t.Helper()
	server := registry.Start()
	t.Cleanup(server.Close)
	require.NoError(t, server.Push("app", ocispec.ImageConfig{}, layers...))

	dir := t.TempDir()
	hostDir := filepath.Join(dir, "localhost:1")
	hostsConfig := fmt.Appendf(nil, "server = 'http://%s'", server.Host())
	require.NoError(t, os.Mkdir(hostDir, 0o755))
	require.NoError(t, os.WriteFile(filepath.Join(hostDir, "hosts.toml"), hostsConfig, 0o600))
	return server, Source{Image: "localhost:1/app", HostDirs: []string{t.TempDir(), dir}}
}

func TestPlanEstimatesEachCompressionFormat(t *testing.T) {
	weights := registry.RandomFile("weights", 40*megabyte)
	zeros := registry.File{Name: "zeros", Data: bytes.Repeat([]byte{0}, 40*megabyte)}
	for name, layer := range map[string]registry.Layer{
		"tar":           newLayer(t, ocispec.MediaTypeImageLayer, weights),
		"gzip":          newLayer(t, ocispec.MediaTypeImageLayerGzip, weights),
		"gzip of zeros": newLayer(t, ocispec.MediaTypeImageLayerGzip, zeros),
		"zstd":          newLayer(t, ocispec.MediaTypeImageLayerZstd, weights),
	} {
		server, source := publish(t, layer)
		plan, err := New().Plan(t.Context(), source, fakeStore{})
		require.NoError(t, err)
		require.Len(t, plan.Layers, 1)
		assert.Equal(t, layer.Size, plan.Layers[0].Download, name)
		assert.InDelta(t, 40*megabyte, plan.Layers[0].Least.Bytes, 12.1*megabyte, name)
		assert.InDelta(t, 45*megabyte, plan.Layers[0].Snapshot.Bytes, 5*megabyte, name)
		assert.Less(t, server.Served(layer), layer.Size/100, name)
	}
}

func TestPlanMarksLayersAsPresentByChainID(t *testing.T) {
	base := newLayer(t, ocispec.MediaTypeImageLayer, registry.RandomFile("a", 10))
	top := newLayer(t, ocispec.MediaTypeImageLayer, registry.RandomFile("b", 10))
	_, source := publish(t, base, top)
	// A layer's diff ID is its chain ID only if the layer has no parent. So this store has the top layer's
	// files, but not on top of the base layer.
	plan, err := New().Plan(t.Context(), source, fakeStore{base.DiffID: true, top.DiffID: true})
	require.NoError(t, err)
	require.Len(t, plan.Layers, 2)
	assert.True(t, plan.Layers[0].Present)
	assert.False(t, plan.Layers[1].Present)
	assert.Equal(t, top.Digest, plan.Layers[1].Blob)
}

func TestPlanSelectsThePlatformFromAnIndex(t *testing.T) {
	formats := map[string]registry.Types{
		ocispec.MediaTypeImageLayerGzip:        registry.OCI,
		images.MediaTypeDockerSchema2LayerGzip: registry.Docker,
	}
	for layerType, types := range formats {
		server, source := publish(t)
		var manifests []ocispec.Descriptor
		layers := map[string]registry.Layer{}
		// "unknown" is how BuildKit marks an attestation.
		for _, architecture := range []string{"unknown", "s390x", runtime.GOARCH, "riscv64"} {
			layers[architecture] = newLayer(t, layerType, registry.RandomFile(architecture, 100))
			config := ocispec.Image{Platform: ocispec.Platform{OS: "linux", Architecture: architecture}}
			manifest, err := server.PushManifest("app", architecture, types, config, layers[architecture])
			require.NoError(t, err)
			manifests = append(manifests, manifest)
		}
		require.NoError(t, server.PushIndex("app", types, manifests...))
		plan, err := New().Plan(t.Context(), source, fakeStore{})
		require.NoError(t, err)
		require.Len(t, plan.Layers, 1)
		assert.Equal(t, layers[runtime.GOARCH].Digest, plan.Layers[0].Blob)
		assert.Equal(t, 2, server.ManifestGets(), "the index, and one manifest")

		require.NoError(t, server.PushIndex("app", types, manifests[:2]...))
		_, err = New().Plan(t.Context(), source, fakeStore{})
		require.ErrorContains(t, err, "no manifest for linux/"+runtime.GOARCH)
	}
}

func TestPlanDetectsCompressionFromContent(t *testing.T) {
	text := registry.File{Name: "text", Data: []byte(hex.EncodeToString(registry.RandomFile("", 10*megabyte).Data))}
	for realType, claimedType := range map[string]string{
		ocispec.MediaTypeImageLayerGzip: images.MediaTypeDockerSchema2Layer,
		ocispec.MediaTypeImageLayerZstd: images.MediaTypeDockerSchema2LayerGzip,
		ocispec.MediaTypeImageLayer:     ocispec.MediaTypeImageLayerZstd,
	} {
		layer := newLayer(t, realType, text)
		size := func() Footprint {
			_, source := publish(t, layer)
			plan, err := New().Plan(t.Context(), source, fakeStore{})
			require.NoError(t, err)
			return plan.Layers[0].Snapshot
		}
		want := size()
		layer.MediaType = claimedType
		assert.Equal(t, want, size(), "%s labelled as %s", realType, claimedType)
	}
}

func TestPlanIsPartialIfSeveralManifestsMatchThePlatform(t *testing.T) {
	server, source := publish(t)
	pushVariant := func(architecture string, features ...string) (ocispec.Descriptor, digest.Digest) {
		layer := newLayer(t, ocispec.MediaTypeImageLayerGzip, registry.RandomFile("a", 100))
		platform := ocispec.Platform{OS: "linux", Architecture: architecture, OSFeatures: features}
		manifest, err := server.PushManifest("app", "variant", registry.OCI, ocispec.Image{Platform: platform}, layer)
		require.NoError(t, err)
		return manifest, layer.Digest
	}
	plain, blob := pushVariant(runtime.GOARCH)
	second, _ := pushVariant(runtime.GOARCH)
	erofs, _ := pushVariant(runtime.GOARCH, "erofs")
	i386, _ := pushVariant("386")

	tests := []struct {
		manifests   []ocispec.Descriptor
		wantPartial bool
	}{
		{manifests: []ocispec.Descriptor{erofs, i386, plain}, wantPartial: false},
		{manifests: []ocispec.Descriptor{plain, second}, wantPartial: true},
	}
	for _, tc := range tests {
		require.NoError(t, server.PushIndex("app", registry.OCI, tc.manifests...))
		plan, err := New().Plan(t.Context(), source, fakeStore{})
		require.NoError(t, err)
		assert.Equal(t, blob, plan.Layers[0].Blob)
		assert.Equal(t, tc.wantPartial, plan.Partial)
	}
}

func TestPlanSamplesALayerOnlyOnce(t *testing.T) {
	layer := newLayer(t, ocispec.MediaTypeImageLayerGzip, registry.RandomFile("weights", 5*megabyte))
	server, source := publish(t, layer)
	estimator := New()
	first, err := estimator.Plan(t.Context(), source, fakeStore{})
	require.NoError(t, err)
	served := server.Served(layer)
	require.Positive(t, served)
	second, err := estimator.Plan(t.Context(), source, fakeStore{})
	require.NoError(t, err)
	assert.Equal(t, first, second)
	assert.Equal(t, served, server.Served(layer))
}

func TestPlanMarksLazyLayersForEachSnapshotter(t *testing.T) {
	plain := newLayer(t, ocispec.MediaTypeImageLayerGzip, registry.RandomFile("a", 10))
	indexed := newLayer(t, ocispec.MediaTypeImageLayerGzip, registry.RandomFile("b", 10))
	indexed.Annotations = map[string]string{"containerd.io/snapshot/stargz/toc.digest": plain.Digest.String()}
	_, source := publish(t, plain, indexed)

	// For each snapshotter, whether the plain layer and the indexed layer are lazy.
	tests := map[string][2]bool{
		"overlayfs": {false, false},
		"nydus":     {false, false},
		"stargz":    {false, true},
		"soci":      {true, true},
	}
	for snapshotter, want := range tests {
		source.Snapshotter = snapshotter
		plan, err := New().Plan(t.Context(), source, fakeStore{})
		require.NoError(t, err)
		assert.Equal(t, want, [2]bool{plan.Layers[0].Lazy, plan.Layers[1].Lazy}, snapshotter)
	}
}

func TestPlanRejectsOversizedAndInvalidDocuments(t *testing.T) {
	for want, manifest := range map[string]string{
		"more than the limit of 1000 entries": `{"layers":[` + strings.Repeat("{},", 1_300_000) + `{}]}`,
		"over the limit of 8388608":           `{"config":{"size":9000000000}}`,
		"read the config":                     `{"config":{"digest":"../../etc/shadow"}}`,
	} {
		server, source := publish(t)
		require.NoError(t, server.PushDocument("app", "latest", ocispec.MediaTypeImageManifest, []byte(manifest)))
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		_, err := New().Plan(t.Context(), source, fakeStore{})
		runtime.ReadMemStats(&after)
		require.ErrorContains(t, err, want)
		assert.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(2*maxDocumentSize), want)
	}
}

func TestReadLayersLimitsNestedIndexes(t *testing.T) {
	index := descriptor{MediaType: ocispec.MediaTypeImageIndex}
	readEndlessIndex := func(context.Context, descriptor) (document, error) {
		return document{Manifests: []descriptor{index}}, nil
	}
	_, _, err := readLayers(t.Context(), readEndlessIndex, index)
	require.ErrorContains(t, err, "nested past the limit")
}

func TestSourceCredentials(t *testing.T) {
	for want, auth := range map[string]*cri.AuthConfig{
		"u:p":    {Username: "u", Password: "p", IdentityToken: "unused", ServerAddress: "https://here"},
		":token": {IdentityToken: "token"},
		"a:b:c":  {Auth: "YTpiOmM="},
		":":      {Username: "u", Password: "p", ServerAddress: "https://elsewhere"},
	} {
		user, secret, err := Source{Auth: auth}.credentials("here")
		require.NoError(t, err)
		assert.Equal(t, want, user+":"+secret)
	}

	// This is "secret" in base64. It has no colon, so it is invalid.
	_, _, err := Source{Auth: &cri.AuthConfig{Auth: "c2VjcmV0"}}.credentials("here")
	require.Error(t, err)
	assert.NotContains(t, err.Error(), "secret")
}
