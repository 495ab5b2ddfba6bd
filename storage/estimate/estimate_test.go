package estimate

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"testing"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuguard/gpuguard/integration/registry"
)

const megabyte = 1_000_000

// snapshots is a node that has the given chain IDs, and no blobs.
type snapshots map[digest.Digest]bool

func (s snapshots) HasSnapshot(_ context.Context, chainID digest.Digest) (bool, error) {
	return s[chainID], nil
}

func (snapshots) ReadBlob(context.Context, ocispec.Descriptor) ([]byte, error) {
	return nil, errors.New("absent")
}

func layerOf(t *testing.T, mediaType string, files ...registry.File) registry.Layer {
	t.Helper()
	layer, err := registry.NewLayer(mediaType, files...)
	require.NoError(t, err)
	return layer
}

// publish serves an image that only a hosts.toml in the second directory leads to.
func publish(t *testing.T, layers ...registry.Layer) (*registry.Registry, Source) {
	t.Helper()
	server := registry.Start()
	t.Cleanup(server.Close)
	require.NoError(t, server.Push("app", ocispec.ImageConfig{}, layers...))
	dir := t.TempDir()
	require.NoError(t, os.Mkdir(filepath.Join(dir, "localhost:1"), 0o755))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "localhost:1", "hosts.toml"), fmt.Appendf(nil, "server = 'http://%s'", server.Host()), 0o600))
	return server, Source{Image: "localhost:1/app", HostDirs: []string{t.TempDir(), dir}}
}

func TestEachKindOfLayer(t *testing.T) {
	weights := registry.RandomFile("weights", 40*megabyte)
	zeros := registry.File{Name: "zeros", Data: bytes.Repeat([]byte{0}, 40*megabyte)}
	for name, layer := range map[string]registry.Layer{
		"tar":           layerOf(t, ocispec.MediaTypeImageLayer, weights),
		"gzip":          layerOf(t, ocispec.MediaTypeImageLayerGzip, weights),
		"gzip of zeros": layerOf(t, ocispec.MediaTypeImageLayerGzip, zeros),
		"zstd":          layerOf(t, ocispec.MediaTypeImageLayerZstd, weights),
	} {
		server, source := publish(t, layer)
		layers, err := Image(t.Context(), source, snapshots{})
		require.NoError(t, err)
		require.Len(t, layers, 1)
		assert.Equal(t, layer.Size, layers[0].Download, name)
		assert.InDelta(t, 42*megabyte, layers[0].Snapshot.Bytes, 2.1*megabyte, name)
		assert.Less(t, server.Served(layer), layer.Size/100, name)
	}
}

func TestOnlyMissingSnapshotsCount(t *testing.T) {
	base, top := layerOf(t, ocispec.MediaTypeImageLayer, registry.RandomFile("a", 10)), layerOf(t, ocispec.MediaTypeImageLayer, registry.RandomFile("b", 10))
	_, source := publish(t, base, top)
	// The top layer's own ID is its chain ID only where it has no parent.
	layers, err := Image(t.Context(), source, snapshots{base.DiffID: true, top.DiffID: true})
	require.NoError(t, err)
	require.Len(t, layers, 1)
	assert.Equal(t, top.Digest, layers[0].Blob)
}

func TestARegistryThatIgnoresRange(t *testing.T) {
	server, source := publish(t, layerOf(t, ocispec.MediaTypeImageLayerGzip, registry.RandomFile("weights", megabyte)))
	server.Intercept(func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			r.Header.Del("Range")
			next.ServeHTTP(w, r)
		})
	})
	layers, err := Image(t.Context(), source, snapshots{})
	require.NoError(t, err)
	assert.InEpsilon(t, softwareRatio*(1+maxOverhead)*megabyte, layers[0].Snapshot.Bytes, 0.01)
	assert.True(t, layers[0].Assumed)
}

func TestTarSize(t *testing.T) {
	const gib = 1 << 30
	expanding := func(ratio int64) sample { return sample{in: megabyte, out: ratio * megabyte} }
	for name, c := range map[string]struct {
		seen observation
		want int64
	}{
		"stated":                 {observation{compressed: gib, declared: 5 * gib}, 5 * gib},
		"the trailer":            {observation{compressed: gib, trailer: new(uint32(2 * gib)), sample: expanding(1)}, 2 * gib},
		"weights past 4 GiB":     {observation{compressed: 9 * gib, trailer: new(uint32(gib + gib/2)), sample: expanding(1)}, 9*gib + gib/2},
		"software past 4 GiB":    {observation{compressed: 5 * gib, trailer: new(uint32(2 * gib)), sample: expanding(2)}, 10 * gib},
		"weights behind text":    {observation{compressed: gib + gib/8, trailer: new(uint32(gib + gib/4)), sample: expanding(4)}, gib + gib/4},
		"never below the blob":   {observation{compressed: 3 * gib, trailer: new(uint32(2 * gib)), sample: expanding(1)}, 6 * gib},
		"the last of many parts": {observation{compressed: 100 * megabyte, trailer: new(uint32(1024)), sample: expanding(2)}, 200 * megabyte},
		"a head of zeros":        {observation{compressed: 101 * megabyte, sample: expanding(200)}, 500 * megabyte},
	} {
		assert.Equal(t, c.want, c.seen.tarSize(), name)
	}
}

func TestSmallFilesTakeWholeBlocks(t *testing.T) {
	files := make([]registry.File, 100)
	for i := range files {
		files[i] = registry.RandomFile(fmt.Sprint(i), 10)
	}
	archive, err := registry.Tar(files...)
	require.NoError(t, err)
	seen, err := takeSample(archive, uncompressed)
	require.NoError(t, err)
	footprint := observation{declared: int64(len(archive)), sample: seen}.footprint()
	assert.InEpsilon(t, 102*blockSize, footprint.Bytes, 0.01)
	assert.EqualValues(t, 102, footprint.Inodes)
}

func TestCredentials(t *testing.T) {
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
	_, _, err := Source{Auth: &cri.AuthConfig{Auth: "c2VjcmV0"}}.credentials("here")
	require.Error(t, err)
	assert.NotContains(t, err.Error(), "secret")
}
