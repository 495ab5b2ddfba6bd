package estimate

import (
	"archive/tar"
	"bytes"
	"io"

	"github.com/klauspost/compress/zstd"
)

// maxSampleOutput limits how much is unpacked in one run of a decompressor. Without it, a highly
// compressed sample, such as a run of zeros, would take too much time and memory.
const maxSampleOutput = 1 << 20

// headSample describes the start of a layer, which is the only part whose tar entries can be listed.
type headSample struct {
	// compressed is the number of bytes that the decompressor read, and unpacked is the number that it produced.
	compressed, unpacked int64
	// entries is the number of tar entries whose headers are in the sample.
	entries int64
	// tarBytes is the length of those entries in the tar stream, including data that is past the end of the sample.
	tarBytes int64
	// diskBytes is the disk space that those entries take when they are extracted.
	diskBytes int64
}

func (s headSample) ratio() float64 {
	return float64(s.unpacked) / float64(s.compressed)
}

// examineHead records what the head of the layer shows. It may modify head.
func (o *observation) examineHead(head []byte) {
	if o.codec == zstdCodec {
		var frame zstd.Header
		if err := frame.Decode(head); err == nil && frame.HasFCS {
			o.firstFrameSize = int64(min(frame.FrameContentSize, maxLayerSize))
		}
		shrinkZstdWindow(head)
	}
	// A head that cannot be decompressed gives an empty sample. containerd will report the
	// error when it pulls the layer.
	o.head, _ = sampleHead(head, o.codec.decompress)
}

// shrinkZstdWindow edits a zstd frame header so that it asks for a window of at most 1 MiB, which saves memory in the
// decoder. That is safe because only maxSampleOutput bytes are unpacked, so no match can refer further back.
func shrinkZstdWindow(head []byte) {
	// The window descriptor follows the magic number and the frame header descriptor.
	const windowDescriptorOffset = 5

	var frame zstd.Header
	if err := frame.Decode(head); err != nil {
		return
	}
	// These kinds of frame have no window descriptor.
	if frame.Skippable || frame.SingleSegment {
		return
	}
	head[windowDescriptorOffset] = min(head[windowDescriptorOffset], zstdWindow1MiB)
}

// sampleHead decompresses the start of a layer, and counts its tar entries until the data ends.
func sampleHead(head []byte, decompress decompressor) (headSample, error) {
	input := bytes.NewReader(head)
	stream, err := decompress(input)
	if err != nil {
		return headSample{}, err
	}
	defer stream.Close()

	var sample headSample
	counter := countingWriter(func(n int) {
		sample.compressed = input.Size() - int64(input.Len())
		sample.unpacked += int64(n)
	})
	archive := tar.NewReader(io.TeeReader(io.LimitReader(stream, maxSampleOutput), counter))
	for {
		header, err := archive.Next()
		if err != nil {
			// An error is the normal end, because the head is only a part of the archive.
			break
		}
		size := entryDataSize(header)
		sample.entries++
		sample.tarBytes = sample.unpacked + roundUp(size, tarBlockSize)
		sample.diskBytes += roundUp(size, blockSize)
		if header.Typeflag == tar.TypeDir {
			sample.diskBytes += blockSize
		}
	}
	return sample, nil
}

// entryDataSize returns the size of the data of a tar entry.
func entryDataSize(header *tar.Header) int64 {
	switch header.Typeflag {
	case tar.TypeLink, tar.TypeSymlink, tar.TypeChar, tar.TypeBlock, tar.TypeDir, tar.TypeFifo:
		// These types have no data, whatever size their header states.
		return 0
	default:
		return min(max(header.Size, 0), maxLayerSize)
	}
}

func roundUp(n, unit int64) int64 {
	return (n + unit - 1) / unit * unit
}

// countingWriter is an [io.Writer] that discards the data, and calls the function with the length of each write.
type countingWriter func(n int)

func (w countingWriter) Write(p []byte) (int, error) {
	w(len(p))
	return len(p), nil
}
