package estimate

import (
	"archive/tar"
	"bytes"
	"compress/flate"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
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

func FuzzADeflateBlockIsFoundAtAnyBit(f *testing.F) {
	for _, level := range []int{flate.HuffmanOnly, flate.BestCompression} {
		var stream bytes.Buffer
		writer, err := flate.NewWriter(&stream, level)
		require.NoError(f, err)
		_, err = writer.Write(compressibleData(600))
		require.NoError(f, errors.Join(err, writer.Close()))
		f.Add(stream.Bytes(), uint8(level))
	}
	f.Fuzz(func(t *testing.T, stream []byte, skip uint8) {
		skip %= 8
		shifted := make([]byte, len(stream)+16)
		for i, b := range stream {
			shifted[i], shifted[i+1] = shifted[i]|b<<skip, b>>(8-skip)
		}
		back, err := io.ReadAll(&bitReader{Reader: bytes.NewReader(shifted[1:]), held: shifted[0], skip: int(skip)})
		require.NoError(t, err)
		assert.True(t, bytes.HasPrefix(back, stream))

		if n, _ := flate.NewReader(bytes.NewReader(stream)).Read(make([]byte, 1)); n > 0 {
			assert.Equal(t, stream[0]>>1&3 == 2, startsDynamicBlock(shifted, int(skip)))
		}
	})
}

func FuzzZstdBlocksAreTheEncoders(f *testing.F) {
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
		rest, replays := append(frame[header.HeaderSize:], make([]byte, zstdLookahead)...), replayBudget(1000)
		size, exact := 0, true
		for last := false; !last; {
			block := parseZstdBlock(rest)
			require.True(t, block.valid)
			if block.kind == zstdCompressed {
				_, known := replays.replay(block, rest)
				exact = exact && known
			}
			size, last, rest = size+block.output(rest, &replays), block.last, rest[block.length:]
		}
		assert.Len(t, rest, zstdLookahead)
		if exact {
			assert.Equal(t, len(data), size)
		}
	})
}

// headOf is a tar's beginning: one header, whose data is left out, and some small files.
func headOf(header tar.Header) ([]byte, error) {
	var head bytes.Buffer
	header.Name = "first"
	err := tar.NewWriter(&head).WriteHeader(&header)
	rest, restErr := registry.Tar(registry.File{Name: "a"}, registry.File{Name: "b"}, registry.File{Name: "c"})
	return append(head.Bytes(), rest...), errors.Join(err, restErr)
}

// The header is made here, since few changes to its bytes would pass its checksum.
func FuzzATarEntryTakesWhatItHolds(f *testing.F) {
	f.Add(byte(tar.TypeReg), int64(512))
	f.Add(byte(tar.TypeDir), int64(0))
	f.Add(byte(tar.TypeLink), int64(1<<30))
	f.Fuzz(func(t *testing.T, kind byte, size int64) {
		head, err := headOf(tar.Header{Typeflag: kind, Size: size})
		if err != nil {
			return
		}
		s, err := sampleHead(head, uncompressed)
		require.NoError(t, err)
		assert.LessOrEqual(t, s.diskBytes, s.tarBytes+s.entries*blockSize)
	})
}

func FuzzNoTarHeadOverflowsTheEstimate(f *testing.F) {
	for _, size := range []int64{0, maxLayerSize} {
		// The writer drops the records of a sparse file, under their real names.
		head, err := headOf(tar.Header{PAXRecords: map[string]string{"GNU.spars_.size": strconv.FormatInt(size, 10), "GNU.spars_.numblocks": "1", "GNU.spars_.map": "0,0"}})
		require.NoError(f, err)
		f.Add(bytes.ReplaceAll(head, []byte("spars_"), []byte("sparse")), uint64(1<<30))
	}
	f.Fuzz(func(t *testing.T, head []byte, size uint64) {
		seen := observation{codec: gzipCodec, compressed: 1 + int64(size%maxLayerSize)}
		seen.declared = seen.compressed
		seen.headSample, _ = sampleHead(head, uncompressed)
		got := seen.layerSize()
		assert.Positive(t, got.least.Bytes)
		assert.GreaterOrEqual(t, got.likely.Bytes, got.least.Bytes)
		assert.Less(t, got.likely.Bytes, int64(1<<63-1)/maxEntries, "the sum of an image's layers fits")
		assert.Positive(t, got.likely.Inodes)
	})
}

func FuzzDocuments(f *testing.F) {
	sum := digest.FromString("")
	// One text serves as the index, the manifest and the config.
	f.Add(fmt.Appendf(nil, `{"manifests": [{"mediaType": %q}, {"platform": {"os": "unknown"}}], "rootfs": {"diff_ids": [%q]},
		"layers": [{"mediaType": %q, "digest": %[2]q, "size": 9000000000000000000, "annotations": {"ci.umo.uncompressed_blob_size": "7"}}]}`,
		ocispec.MediaTypeImageManifest, sum, ocispec.MediaTypeImageLayerGzip))
	f.Add(fmt.Appendf(nil, `{"manifests": [{"mediaType": %q}], "layers": null}`, ocispec.MediaTypeImageIndex))
	f.Fuzz(func(t *testing.T, data []byte) {
		reads := 0
		layers, diffIDs, _ := readLayers(t.Context(), func(context.Context, descriptor) (doc document, err error) {
			reads++
			err = json.Unmarshal(data, &doc)
			return doc, err
		}, descriptor{MediaType: ocispec.MediaTypeImageIndex})
		assert.LessOrEqual(t, reads, maxIndexDepth+2)
		require.Len(t, diffIDs, len(layers))
		for i, layer := range layers {
			// A digest becomes part of a URL.
			require.NoError(t, errors.Join(layer.Digest.Validate(), diffIDs[i].Validate()))
			assert.True(t, layer.Size >= 0 && layer.Size <= maxLayerSize, "size %d", layer.Size)
		}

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
			assert.Equal(t, []any{want.MediaType, want.Digest, want.Size}, []any{got.MediaType, got.Digest, got.Size})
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
