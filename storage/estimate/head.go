package estimate

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"io"
	"slices"

	"github.com/klauspost/compress/zstd"
)

const (
	// maxSampleOutput bounds the work and the memory that a sample of zeros can cause.
	maxSampleOutput = 1 << 20
)

// sample is the beginning of a layer, the only part whose files can be listed.
type headSample struct {
	// in compressed bytes gave out bytes of tar.
	in, out int64
	// The entries that start there span tarBytes of tar, and take diskBytes.
	entries, tarBytes, diskBytes int64
}

func (s headSample) ratio() float64 { return float64(s.out) / float64(s.in) }

type decompressor func(io.Reader) (io.ReadCloser, error)

func uncompressed(r io.Reader) (io.ReadCloser, error) { return io.NopCloser(r), nil }

func gunzip(r io.Reader) (io.ReadCloser, error) { return gzip.NewReader(r) }

func unzstd(r io.Reader) (io.ReadCloser, error) {
	decoder, err := zstd.NewReader(r, zstd.WithDecoderConcurrency(1), zstd.WithDecoderLowmem(true), zstd.WithDecoderMaxWindow(maxSampleOutput))
	if err != nil {
		return nil, err
	}
	return decoder.IOReadCloser(), nil
}

// shrinkWindow lowers the memory that a zstd frame asks for to what is unpacked of it. No match there reaches further.
func shrinkWindow(head []byte) {
	const descriptorAt, windowOfOneMiB = 5, 10 << 3
	var frame zstd.Header
	if frame.Decode(head) == nil && !frame.Skippable && !frame.SingleSegment {
		head[descriptorAt] = min(head[descriptorAt], windowOfOneMiB)
	}
}

// tarCrowding stands in for the ratio of a plain tar, where only the number of files varies.
func tarFileDensity(stretch []byte) float64 {
	return fileDensity(int64(bytes.Count(stretch, []byte("\x00ustar"))), int64(len(stretch)))
}

func fileDensity(entries, tarBytes int64) float64 {
	return 1 + float64(entries*blockSize)/float64(tarBytes)
}

// dataless are the kinds of entry that hold nothing, whatever size their header states.
var dataless = []byte{tar.TypeLink, tar.TypeSymlink, tar.TypeChar, tar.TypeBlock, tar.TypeDir, tar.TypeFifo}

// takeSample unpacks a layer's first bytes until they give out.
func sampleHead(head []byte, decompress decompressor) (headSample, error) {
	input := bytes.NewReader(head)
	stream, err := decompress(input)
	if err != nil {
		return headSample{}, err
	}
	defer stream.Close()

	var s headSample
	archive := tar.NewReader(io.TeeReader(io.LimitReader(stream, maxSampleOutput), meter(func(n int) {
		s.in, s.out = input.Size()-int64(input.Len()), s.out+int64(n)
	})))
	for header, err := archive.Next(); err == nil; header, err = archive.Next() {
		size := min(max(header.Size, 0), maxLayerSize)
		if slices.Contains(dataless, header.Typeflag) {
			size = 0
		}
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
