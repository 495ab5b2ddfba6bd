package estimate

import (
	"archive/tar"
	"bytes"
	"compress/flate"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"math"
	"net/url"
	"strconv"
	"testing"

	"github.com/klauspost/compress/zstd"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/integration/registry"
)

func FuzzStartsDynamicBlockAtAnyBitOffset(f *testing.F) {
	for _, level := range []int{flate.HuffmanOnly, flate.BestCompression} {
		var stream bytes.Buffer
		writer, err := flate.NewWriter(&stream, level)
		require.NoError(f, err)
		_, err = writer.Write(compressibleData(600))
		require.NoError(f, err)
		require.NoError(f, writer.Close())
		f.Add(stream.Bytes(), uint8(level))
	}
	f.Fuzz(func(t *testing.T, stream []byte, shift uint8) {
		shift %= 8
		shifted := make([]byte, len(stream)+16)
		for i, b := range stream {
			shifted[i] |= b << shift
			shifted[i+1] = b >> (8 - shift)
		}
		readBack, err := io.ReadAll(newBitReader(shifted, int(shift)))
		require.NoError(t, err)
		assert.True(t, bytes.HasPrefix(readBack, stream))

		// If the stream decodes, its first block is real, and must be recognized if it is a dynamic block.
		decoded, _ := flate.NewReader(bytes.NewReader(stream)).Read(make([]byte, 1))
		if decoded > 0 {
			blockType := (stream[0] >> 1) & 0b11
			assert.Equal(t, blockType == 0b10, startsDynamicBlock(shifted, int(shift)))
		}
	})
}

func FuzzParseZstdBlockAgreesWithTheEncoder(f *testing.F) {
	encoder, err := zstd.NewWriter(nil, zstd.WithEncoderCRC(false), zstd.WithEncoderConcurrency(1))
	require.NoError(f, err)
	f.Add(compressibleData(1000), uint8(140))
	f.Add(compressibleData(200), uint8(0))
	f.Add(incompressibleData(300), uint8(0))
	f.Add([]byte{0}, uint8(255))
	f.Fuzz(func(t *testing.T, part []byte, repeats uint8) {
		if len(part) == 0 || len(part) > 8<<10 {
			return
		}
		data := bytes.Repeat(part, 1+int(repeats))
		frame := encoder.EncodeAll(data, nil)
		var header zstd.Header
		require.NoError(t, header.Decode(frame))

		rest := append(frame[header.HeaderSize:], make([]byte, zstdLookahead)...)
		replays := replayBudget(1000)
		size := 0
		exact := true
		for {
			block := parseZstdBlock(rest)
			require.True(t, block.valid)
			if block.kind == zstdCompressed {
				_, replayed := replays.replay(block, rest)
				exact = exact && replayed
			}
			size += block.unpackedSize(rest, &replays)
			rest = rest[block.length:]
			if block.last {
				break
			}
		}
		assert.Len(t, rest, zstdLookahead)
		if exact {
			assert.Equal(t, len(data), size)
		}
	})
}

// tarHeadWith returns the start of a tar: the given header without its data, followed by three empty files.
func tarHeadWith(header tar.Header) ([]byte, error) {
	var head bytes.Buffer
	header.Name = "first"
	if err := tar.NewWriter(&head).WriteHeader(&header); err != nil {
		return nil, err
	}
	rest, err := registry.Tar(registry.File{Name: "a"}, registry.File{Name: "b"}, registry.File{Name: "c"})
	if err != nil {
		return nil, err
	}
	return append(head.Bytes(), rest...), nil
}

// The fuzzer varies the header's fields and not its bytes, because almost any change to the
// bytes would fail the checksum.
func FuzzSampleHeadCountsOnlyTheDataOfAnEntry(f *testing.F) {
	f.Add(byte(tar.TypeReg), int64(512))
	f.Add(byte(tar.TypeDir), int64(0))
	f.Add(byte(tar.TypeLink), int64(1<<30))
	f.Fuzz(func(t *testing.T, kind byte, size int64) {
		head, err := tarHeadWith(tar.Header{Typeflag: kind, Size: size})
		if err != nil {
			return
		}
		sample, err := sampleHead(head, uncompressed)
		require.NoError(t, err)
		assert.LessOrEqual(t, sample.diskBytes, sample.tarBytes+sample.entries*blockSize)
	})
}

func FuzzLayerSizeDoesNotOverflow(f *testing.F) {
	for _, size := range []int64{0, maxLayerSize} {
		// archive/tar does not write "GNU.sparse" records. So write them under a different name, and
		// correct the name afterwards.
		head, err := tarHeadWith(tar.Header{PAXRecords: map[string]string{
			"GNU.spars_.size":      strconv.FormatInt(size, 10),
			"GNU.spars_.numblocks": "1",
			"GNU.spars_.map":       "0,0",
		}})
		require.NoError(f, err)
		f.Add(bytes.ReplaceAll(head, []byte("spars_"), []byte("sparse")), uint64(1<<30))
	}
	f.Fuzz(func(t *testing.T, head []byte, size uint64) {
		observed := observation{codec: gzipCodec, compressedSize: 1 + int64(size%maxLayerSize)}
		observed.declaredSize = observed.compressedSize
		observed.head, _ = sampleHead(head, uncompressed)
		got := observed.layerSize()
		assert.Positive(t, got.least.Bytes)
		assert.GreaterOrEqual(t, got.likely.Bytes, got.least.Bytes)
		assert.Less(t, got.likely.Bytes, int64(math.MaxInt64)/maxEntries, "the sum of an image's layers must not overflow")
		assert.Positive(t, got.likely.Inodes)
	})
}

func FuzzReadLayers(f *testing.F) {
	sum := digest.FromString("")
	// The same JSON document is used as the index, the manifest and the config.
	f.Add(fmt.Appendf(nil, `{"manifests": [{"mediaType": %q}, {"platform": {"os": "unknown"}}], "rootfs": {"diff_ids": [%q]},
		"layers": [{"mediaType": %q, "digest": %[2]q, "size": 9000000000000000000,
		"annotations": {"ci.umo.uncompressed_blob_size": "7"}}]}`,
		ocispec.MediaTypeImageManifest, sum, ocispec.MediaTypeImageLayerGzip))
	f.Add(fmt.Appendf(nil, `{"manifests": [{"mediaType": %q}], "layers": null}`, ocispec.MediaTypeImageIndex))
	f.Fuzz(func(t *testing.T, data []byte) {
		reads := 0
		read := func(context.Context, descriptor) (doc document, err error) {
			reads++
			err = json.Unmarshal(data, &doc)
			return doc, err
		}
		layers, diffIDs, _ := readLayers(t.Context(), read, descriptor{MediaType: ocispec.MediaTypeImageIndex})
		assert.LessOrEqual(t, reads, maxIndexDepth+2)
		require.Len(t, diffIDs, len(layers))
		for i, layer := range layers {
			// Digests must be valid, because they become part of URLs.
			require.NoError(t, layer.Digest.Validate())
			require.NoError(t, diffIDs[i].Validate())
			assert.True(t, layer.Size >= 0 && layer.Size <= maxLayerSize, "size %d", layer.Size)
		}

		// The document type must decode the same layers as the OCI manifest type.
		var reference ocispec.Manifest
		if json.Unmarshal(data, &reference) != nil || len(reference.Layers) > maxEntries {
			return
		}
		written, err := json.Marshal(reference)
		require.NoError(t, err)
		var doc document
		require.NoError(t, json.Unmarshal(written, &doc))
		require.Len(t, doc.Layers, len(reference.Layers))
		for i, want := range reference.Layers {
			got := doc.Layers[i]
			assert.Equal(t, want.MediaType, got.MediaType)
			assert.Equal(t, want.Digest, got.Digest)
			assert.Equal(t, want.Size, got.Size)
		}
	})
}

func FuzzRedactLeavesNoQuery(f *testing.F) {
	f.Add("X-Amz-Expires=1200&X-Amz-Signature=0f3a")
	f.Add(`filename="a b"&signature=0f3a`)
	f.Fuzz(func(t *testing.T, query string) {
		err := &url.Error{Op: "Get", URL: "https://cdn.example/blob?" + query, Err: io.EOF}
		assert.EqualError(t, redact(err), `Get "https://cdn.example/blob": EOF`)
	})
}
