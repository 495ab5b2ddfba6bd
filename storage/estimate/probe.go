package estimate

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"context"
	"encoding/binary"
	"io"
	"strconv"
	"strings"

	"github.com/klauspost/compress/zstd"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

const (
	// A sample is a two-hundredth of its layer, within these bounds.
	sampleShare   = 200
	minSampleSize = 4 << 10
	maxSampleSize = 1 << 20
	// maxSampleOutput bounds the work that a sample of zeros can cause.
	maxSampleOutput = 256 << 20
	// maxZstdWindow bounds the memory that a sample's header can ask for.
	maxZstdWindow = 32 << 20
)

// sizeAnnotations state a layer's unpacked size; stargz and umoci write them.
var sizeAnnotations = []string{"io.containers.estargz.uncompressed-size", "ci.umo.uncompressed_blob_size"}

type decompressor func(io.Reader) (io.ReadCloser, error)

func uncompressed(r io.Reader) (io.ReadCloser, error) { return io.NopCloser(r), nil }

func gunzip(r io.Reader) (io.ReadCloser, error) { return gzip.NewReader(r) }

func unzstd(r io.Reader) (io.ReadCloser, error) {
	decoder, err := zstd.NewReader(r, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxZstdWindow))
	if err != nil {
		return nil, err
	}
	return decoder.IOReadCloser(), nil
}

// probe reads the two ends of a layer. On an error it returns what it has so far.
func probe(ctx context.Context, repo *repository, blob ocispec.Descriptor) (observation, error) {
	seen := observation{compressed: blob.Size}
	for _, key := range sizeAnnotations {
		if size, err := strconv.ParseInt(blob.Annotations[key], 10, 64); err == nil {
			seen.declared = size
		}
	}
	var decompress decompressor
	switch {
	case strings.HasSuffix(blob.MediaType, "gzip"):
		decompress = gunzip
		if seen.declared <= 0 && blob.Size >= 4 {
			field, err := repo.readRange(ctx, blob, blob.Size-4, 4)
			if err != nil {
				return seen, err
			}
			seen.trailer = new(binary.LittleEndian.Uint32(field))
		}
	case strings.HasSuffix(blob.MediaType, "zstd"):
		decompress = unzstd
	case strings.HasSuffix(blob.MediaType, "tar"):
		seen.declared = blob.Size
		decompress = uncompressed
	}
	length := min(blob.Size/sampleShare, maxSampleSize)
	if decompress == nil || length < minSampleSize {
		return seen, nil
	}
	head, err := repo.readRange(ctx, blob, 0, length)
	if err != nil {
		return seen, err
	}
	seen.sample, err = takeSample(head, decompress)
	return seen, err
}

// takeSample unpacks a layer's first bytes until they give out.
func takeSample(head []byte, decompress decompressor) (sample, error) {
	input := bytes.NewReader(head)
	stream, err := decompress(input)
	if err != nil {
		return sample{}, err
	}
	defer stream.Close()

	var s sample
	archive := tar.NewReader(io.TeeReader(io.LimitReader(stream, maxSampleOutput), meter(func(n int) {
		s.in, s.out = input.Size()-int64(input.Len()), s.out+int64(n)
	})))
	for header, err := archive.Next(); err == nil; header, err = archive.Next() {
		size := min(max(header.Size, 0), maxLayerSize)
		s.entries++
		s.tarBytes = s.out + roundUp(size, tarBlockSize)
		s.diskBytes += roundUp(size, blockSize)
		if header.Typeflag == tar.TypeDir {
			s.diskBytes += blockSize
		}
	}
	return s, nil
}

// meter is a writer that only counts.
type meter func(n int)

func (m meter) Write(p []byte) (int, error) {
	m(len(p))
	return len(p), nil
}
