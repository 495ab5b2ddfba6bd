package estimate

import (
	"bytes"
	"compress/gzip"
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"testing"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/integration/registry"
)

// prose is words at random, which shrink about as programs do.
func compressibleData(size int) []byte {
	random := rand.New(rand.NewPCG(1, 2))
	words := make([]string, 4000)
	for i := range words {
		words[i] = fmt.Sprintf("%x ", random.Uint64()>>random.IntN(56))
	}
	var text []byte
	for len(text) < size {
		text = append(text, words[random.IntN(1+random.IntN(len(words)))]...)
	}
	return text[:size]
}

func incompressibleData(size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	return data
}

func sizeOf(t *testing.T, mediaType string, size int64, blob io.ReaderAt) layerSize {
	t.Helper()
	seen, err := probe(t.Context(), func(_ context.Context, offset, length int64, use func([]byte)) error {
		data := make([]byte, length)
		_, err := blob.ReadAt(data, offset)
		use(data)
		return err
	}, descriptor{MediaType: mediaType, Size: size})
	require.NoError(t, err)
	return seen.layerSize()
}

func packed(t *testing.T, mediaType string, parts ...[]byte) []byte {
	t.Helper()
	readers := make([]io.Reader, len(parts))
	for i, part := range parts {
		readers[i] = bytes.NewReader(part)
	}
	layer, err := registry.Pack(mediaType, gzip.BestSpeed, readers...)
	require.NoError(t, err)
	return layer.Data()
}

func TestAStretchFromTheMiddleShowsTheRatio(t *testing.T) {
	for mediaType, c := range map[string]*codec{ocispec.MediaTypeImageLayerGzip: gzipCodec, ocispec.MediaTypeImageLayerZstd: zstdCodec} {
		for name, data := range map[string][]byte{"prose": compressibleData(4 << 20), "noise": incompressibleData(4 << 20)} {
			blob := packed(t, mediaType, data)
			for offset := int64(100_001); offset+c.stretch < int64(len(blob)); offset += 200_003 {
				assert.InEpsilon(t, float64(len(data))/float64(len(blob)), c.ratio(blob[offset:][:c.stretch]), 0.15, "%s of %s at %d", mediaType, name, offset)
			}
		}
	}
}

// repeated is a blob of one gzip member or zstd frame many times over, with a tail.
type repeated struct {
	unit  []byte
	count int64
	tail  []byte
}

func (r repeated) size() int64 { return int64(len(r.unit))*r.count + int64(len(r.tail)) }

func (r repeated) ReadAt(p []byte, offset int64) (int, error) {
	for i := range p {
		if at := offset + int64(i); at < r.size()-int64(len(r.tail)) {
			p[i] = r.unit[at%int64(len(r.unit))]
		} else {
			p[i] = r.tail[at-r.size()+int64(len(r.tail))]
		}
	}
	return len(p), nil
}

func TestLayersOfManyGigabytes(t *testing.T) {
	const unit, count = 4 << 20, 2900
	for name, data := range map[string][]byte{"software": compressibleData(unit), "weights": incompressibleData(unit), "weights behind software": slices.Concat(compressibleData(unit/4), incompressibleData(3*unit/4))} {
		const total = int64(unit) * count
		wrapped := []byte{byte(total & 0xff), byte(total >> 8 & 0xff), byte(total >> 16 & 0xff), byte(total >> 24 & 0xff)}
		gzipped := packed(t, ocispec.MediaTypeImageLayerGzip, data)

		blob := repeated{gzipped, count, wrapped}
		size := sizeOf(t, "gzip", blob.size(), blob)
		assert.Equal(t, Trailer, size.basis, name)
		assert.InDelta(t, 1.07, float64(size.likely.Bytes)/float64(total), 0.07, "%s: the trailer has wrapped twice", name)

		for codec, blob := range map[string]repeated{"gzip": {gzipped, count, nil}, "zstd": {packed(t, ocispec.MediaTypeImageLayerZstd, data), count, nil}} {
			size := sizeOf(t, codec, blob.size(), blob)
			peak := float64(blob.size()+size.likely.Bytes) / float64(blob.size()+total)
			assert.InDelta(t, 1.1, peak, 0.2, "%s in many parts of %s", name, codec)
		}
	}
}

func TestTarSize(t *testing.T) {
	const gib = 1 << 30
	at := func(ratio float64) []float64 { return slices.Repeat([]float64{ratio}, stretchesPerRound) }
	for name, c := range map[string]struct {
		seen observation
		want int64
	}{
		"stated":                    {observation{compressed: gib, declared: 5 * gib}, 5 * gib},
		"the trailer":               {observation{compressed: gib, trailer: new(uint32(2 * gib)), ratios: at(2.3)}, 2 * gib},
		"the trailer alone":         {observation{compressed: megabyte, trailer: new(uint32(gib))}, gib},
		"weights past 4 GiB":        {observation{compressed: 9 * gib, trailer: new(uint32(gib + gib/2)), ratios: at(1)}, 9*gib + gib/2},
		"software past 4 GiB":       {observation{compressed: 5 * gib, trailer: new(uint32(2 * gib)), ratios: at(2)}, 10 * gib},
		"wrapped, though it fits":   {observation{compressed: 2 * gib, trailer: new(uint32(3 * gib)), ratios: at(3.4)}, 7 * gib},
		"CUDA, which expands less":  {observation{compressed: 8 * gib, trailer: new(uint32(3 * gib)), ratios: []float64{1.7, 2.2, 1.8, 2, 1.9, 1.8, 2.1, 1.7}}, 15 * gib},
		"the last of many members":  {observation{compressed: 100 * megabyte, trailer: new(uint32(1024)), ratios: at(2)}, 200 * megabyte},
		"the last of two members":   {observation{compressed: 128 << 20, trailer: new(uint32(192 << 20)), ratios: at(3)}, 384 << 20},
		"a frame that is the whole": {observation{compressed: gib, firstFrame: 3 * gib, ratios: at(3.2)}, 3 * gib},
		"the first of many frames":  {observation{compressed: gib, firstFrame: megabyte, ratios: at(3)}, 3 * gib},
	} {
		c.seen.codec = gzipCodec
		size, _ := c.seen.tarSize()
		assert.Equal(t, c.want, size, name)
	}
}

func TestSmallFilesTakeWholeBlocksAndInodes(t *testing.T) {
	const count = 60_000
	files, data := make([]registry.File, count), incompressibleData(count*300)
	for i := range files {
		files[i] = registry.File{Name: fmt.Sprint(i), Data: data[i*300:][:300]}
	}
	for _, mediaType := range []string{ocispec.MediaTypeImageLayer, ocispec.MediaTypeImageLayerGzip} {
		layer := newLayer(t, mediaType, files...)
		size := sizeOf(t, mediaType, layer.Size, bytes.NewReader(layer.Data()))
		assert.InEpsilon(t, count*blockSize, size.likely.Bytes, 0.02, mediaType)
		assert.InEpsilon(t, count, size.likely.Inodes, 0.02, mediaType)
	}
}

func TestAGuessedWrapIsNoLowerBound(t *testing.T) {
	seen := observation{codec: gzipCodec, compressed: 10e9, trailer: new(uint32(1 << 30)), headSample: headSample{in: 1000, out: 4000}}
	assert.False(t, seen.isExact())
	assert.EqualValues(t, 10e9, seen.layerSize().least.Bytes)
}

func TestSmallFilesAtTheHeadOfAPlainTarDoNotStandForTheRest(t *testing.T) {
	files := make([]registry.File, 500)
	for i := range files {
		files[i] = registry.File{Name: fmt.Sprint("etc/", i), Data: []byte("setting")}
	}
	layer := newLayer(t, ocispec.MediaTypeImageLayer, append(files, registry.File{Name: "weights", Data: incompressibleData(40 * megabyte)})...)
	size := sizeOf(t, layer.MediaType, layer.Size, bytes.NewReader(layer.Data()))
	assert.InEpsilon(t, 42*megabyte, size.likely.Bytes, 0.05)
	assert.Less(t, size.likely.Inodes, int64(1000))
}

func FuzzStretch(f *testing.F) {
	for _, mediaType := range []string{ocispec.MediaTypeImageLayerGzip, ocispec.MediaTypeImageLayerZstd} {
		layer, err := registry.Pack(mediaType, gzip.BestSpeed, bytes.NewReader(compressibleData(8000)), bytes.NewReader(compressibleData(500)))
		require.NoError(f, err)
		f.Add(layer.Data())
	}
	f.Fuzz(func(t *testing.T, stretch []byte) {
		stretch = append(stretch, make([]byte, 8)...)
		for _, c := range []*codec{gzipCodec, zstdCodec} {
			seen := observation{codec: c, compressed: 100 * int64(len(stretch)), ratios: []float64{c.ratio(stretch)}}
			seen.examineHead(stretch)
			size := seen.layerSize()
			assert.Positive(t, size.least.Bytes)
			assert.GreaterOrEqual(t, size.likely.Bytes, size.least.Bytes)
		}
	})
}
