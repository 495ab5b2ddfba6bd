package estimate

import (
	"bytes"
	"compress/gzip"
	"context"
	"encoding/binary"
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

// compressibleData returns a random sequence of words, which compresses about as well as programs do.
func compressibleData(size int) []byte {
	random := rand.New(rand.NewPCG(1, 2))
	words := make([]string, 4000)
	for i := range words {
		words[i] = fmt.Sprintf("%x ", random.Uint64()>>random.IntN(56))
	}
	var text []byte
	for len(text) < size {
		// Earlier words are more frequent.
		index := random.IntN(1 + random.IntN(len(words)))
		text = append(text, words[index]...)
	}
	return text[:size]
}

// incompressibleData returns random bytes, which compress as little as model weights do.
func incompressibleData(size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	return data
}

// sizeOf estimates the unpacked size of a blob, without a registry.
func sizeOf(t *testing.T, mediaType string, size int64, blob io.ReaderAt) layerSize {
	t.Helper()
	read := func(_ context.Context, offset, length int64, use func([]byte)) error {
		data := make([]byte, length)
		_, err := blob.ReadAt(data, offset)
		use(data)
		return err
	}
	observed, err := New().probe(t.Context(), read, descriptor{MediaType: mediaType, Size: size})
	require.NoError(t, err)
	return observed.layerSize()
}

// compress compresses each part separately, and returns the concatenation.
func compress(t *testing.T, mediaType string, parts ...[]byte) []byte {
	t.Helper()
	readers := make([]io.Reader, len(parts))
	for i, part := range parts {
		readers[i] = bytes.NewReader(part)
	}
	layer, err := registry.Pack(mediaType, gzip.BestSpeed, readers...)
	require.NoError(t, err)
	return layer.Data()
}

func TestStretchRatioMatchesTheRatioOfTheWholeBlob(t *testing.T) {
	codecs := map[string]*codec{
		ocispec.MediaTypeImageLayerGzip: gzipCodec,
		ocispec.MediaTypeImageLayerZstd: zstdCodec,
	}
	contents := map[string][]byte{
		"software": compressibleData(4 << 20),
		"weights":  incompressibleData(4 << 20),
	}
	for mediaType, c := range codecs {
		for name, data := range contents {
			blob := compress(t, mediaType, data)
			want := float64(len(data)) / float64(len(blob))
			for offset := int64(100_001); offset+c.stretchLength < int64(len(blob)); offset += 200_003 {
				stretch := blob[offset:][:c.stretchLength]
				assert.InEpsilon(t, want, c.stretchRatio(stretch), 0.15, "%s of %s at %d", mediaType, name, offset)
			}
		}
	}
}

// repeatedBlob is a large blob that takes little memory. It consists of count copies of one gzip member or
// zstd frame, followed by a tail.
type repeatedBlob struct {
	unit  []byte
	count int64
	tail  []byte
}

func (r repeatedBlob) size() int64 {
	return int64(len(r.unit))*r.count + int64(len(r.tail))
}

func (r repeatedBlob) ReadAt(p []byte, offset int64) (int, error) {
	tailStart := r.size() - int64(len(r.tail))
	for i := range p {
		position := offset + int64(i)
		if position < tailStart {
			p[i] = r.unit[position%int64(len(r.unit))]
		} else {
			p[i] = r.tail[position-tailStart]
		}
	}
	return len(p), nil
}

func TestProbeEstimatesLayersOfManyGigabytes(t *testing.T) {
	const (
		unitSize = 4 << 20
		count    = 2900
		total    = int64(unitSize) * count
	)
	contents := map[string][]byte{
		"software":               compressibleData(unitSize),
		"weights":                incompressibleData(unitSize),
		"software, then weights": slices.Concat(compressibleData(unitSize/4), incompressibleData(3*unitSize/4)),
	}
	for name, data := range contents {
		gzipMember := compress(t, ocispec.MediaTypeImageLayerGzip, data)
		zstdFrame := compress(t, ocispec.MediaTypeImageLayerZstd, data)

		// With this trailer, the blob looks like one large gzip member.
		trailer := binary.LittleEndian.AppendUint32(nil, uint32(total%gzipWrap))
		blob := repeatedBlob{unit: gzipMember, count: count, tail: trailer}
		size := sizeOf(t, "gzip", blob.size(), blob)
		assert.Equal(t, Trailer, size.basis, name)
		assert.InDelta(t, 1.07, float64(size.likely.Bytes)/float64(total), 0.07, "%s: the trailer has wrapped twice", name)

		for mediaType, unit := range map[string][]byte{"gzip": gzipMember, "zstd": zstdFrame} {
			blob := repeatedBlob{unit: unit, count: count}
			size := sizeOf(t, mediaType, blob.size(), blob)
			estimatedPeak := blob.size() + size.likely.Bytes
			realPeak := blob.size() + total
			assert.InDelta(t, 1.1, float64(estimatedPeak)/float64(realPeak), 0.2, "%s in many parts of %s", name, mediaType)
		}
	}
}

func TestTarSize(t *testing.T) {
	const gib = 1 << 30
	uniform := func(ratio float64) []float64 {
		return slices.Repeat([]float64{ratio}, stretchesPerRound)
	}
	tests := map[string]struct {
		observed observation
		want     int64
	}{
		"a declared size": {
			observed: observation{compressedSize: gib, declaredSize: 5 * gib},
			want:     5 * gib,
		},
		"a trailer that agrees with the stretches": {
			observed: observation{compressedSize: gib, trailer: new(uint32(2 * gib)), ratios: uniform(2.3)},
			want:     2 * gib,
		},
		"a trailer without stretches": {
			observed: observation{compressedSize: megabyte, trailer: new(uint32(gib))},
			want:     gib,
		},
		"weights larger than 4 GiB": {
			observed: observation{compressedSize: 9 * gib, trailer: new(uint32(gib + gib/2)), ratios: uniform(1)},
			want:     9*gib + gib/2,
		},
		"software larger than 4 GiB": {
			observed: observation{compressedSize: 5 * gib, trailer: new(uint32(2 * gib)), ratios: uniform(2)},
			want:     10 * gib,
		},
		"a wrapped trailer that is still larger than the blob": {
			observed: observation{compressedSize: 2 * gib, trailer: new(uint32(3 * gib)), ratios: uniform(3.4)},
			want:     7 * gib,
		},
		"CUDA libraries, which compress less than typical software": {
			observed: observation{
				compressedSize: 8 * gib,
				trailer:        new(uint32(3 * gib)),
				ratios:         []float64{1.7, 2.2, 1.8, 2, 1.9, 1.8, 2.1, 1.7},
			},
			want: 15 * gib,
		},
		"the trailer of the last of many gzip members": {
			observed: observation{compressedSize: 100 * megabyte, trailer: new(uint32(1024)), ratios: uniform(2)},
			want:     200 * megabyte,
		},
		"the trailer of the last of two gzip members": {
			observed: observation{compressedSize: 128 << 20, trailer: new(uint32(192 << 20)), ratios: uniform(3)},
			want:     384 << 20,
		},
		"the header of the only zstd frame": {
			observed: observation{compressedSize: gib, firstFrameSize: 3 * gib, ratios: uniform(3.2)},
			want:     3 * gib,
		},
		"the header of the first of many zstd frames": {
			observed: observation{compressedSize: gib, firstFrameSize: megabyte, ratios: uniform(3)},
			want:     3 * gib,
		},
	}
	for name, tc := range tests {
		tc.observed.codec = gzipCodec
		size, _ := tc.observed.tarSize()
		assert.Equal(t, tc.want, size, name)
	}
}

func TestLayerSizeCountsABlockAndAnInodeForEachSmallFile(t *testing.T) {
	const (
		count    = 60_000
		fileSize = 300
	)
	data := incompressibleData(count * fileSize)
	files := make([]registry.File, count)
	for i := range files {
		files[i] = registry.File{Name: fmt.Sprint(i), Data: data[i*fileSize:][:fileSize]}
	}
	for _, mediaType := range []string{ocispec.MediaTypeImageLayer, ocispec.MediaTypeImageLayerGzip} {
		layer := newLayer(t, mediaType, files...)
		size := sizeOf(t, mediaType, layer.Size, bytes.NewReader(layer.Data()))
		assert.InEpsilon(t, count*blockSize, size.likely.Bytes, 0.02, mediaType)
		assert.InEpsilon(t, count, size.likely.Inodes, 0.02, mediaType)
	}
}

func TestLayerSizeDoesNotUseAWrappedTrailerAsLowerBound(t *testing.T) {
	observed := observation{
		codec:          gzipCodec,
		compressedSize: 10e9,
		trailer:        new(uint32(1 << 30)),
		head:           headSample{compressed: 1000, unpacked: 4000},
	}
	assert.False(t, observed.isExact())
	assert.EqualValues(t, 10e9, observed.layerSize().least.Bytes)
}

func TestLayerSizeDoesNotExtrapolateFromAnUnrepresentativeHead(t *testing.T) {
	files := make([]registry.File, 500)
	for i := range files {
		files[i] = registry.File{Name: fmt.Sprint("etc/", i), Data: []byte("setting")}
	}
	files = append(files, registry.File{Name: "weights", Data: incompressibleData(40 * megabyte)})
	layer := newLayer(t, ocispec.MediaTypeImageLayer, files...)
	size := sizeOf(t, layer.MediaType, layer.Size, bytes.NewReader(layer.Data()))
	assert.InEpsilon(t, 42*megabyte, size.likely.Bytes, 0.05)
	assert.Less(t, size.likely.Inodes, int64(1000))
}

func FuzzLayerSizeFromAnyStretch(f *testing.F) {
	for _, mediaType := range []string{ocispec.MediaTypeImageLayerGzip, ocispec.MediaTypeImageLayerZstd} {
		first := bytes.NewReader(compressibleData(8000))
		second := bytes.NewReader(compressibleData(500))
		layer, err := registry.Pack(mediaType, gzip.BestSpeed, first, second)
		require.NoError(f, err)
		f.Add(layer.Data())
	}
	f.Fuzz(func(t *testing.T, stretch []byte) {
		stretch = append(stretch, make([]byte, 8)...)
		for _, c := range []*codec{gzipCodec, zstdCodec} {
			observed := observation{
				codec:          c,
				compressedSize: 100 * int64(len(stretch)),
				ratios:         []float64{c.stretchRatio(stretch)},
			}
			observed.examineHead(stretch)
			size := observed.layerSize()
			assert.Positive(t, size.least.Bytes)
			assert.GreaterOrEqual(t, size.likely.Bytes, size.least.Bytes)
		}
	})
}
