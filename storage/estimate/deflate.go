package estimate

import (
	"compress/flate"
	"io"
)

const (
	// deflateWindow is the largest distance over which a match can refer back.
	deflateWindow = 32 << 10
	// minDeflateRun is the number of bytes that must decode without error before a block is accepted as real.
	// Random bytes that only look like a block header cause an error sooner.
	minDeflateRun = 2 << 10
)

// The header of a block with dynamic Huffman codes (RFC 1951, section 3.2.7). Offsets and widths are in bits.
// The first bit, BFINAL, is not needed.
const (
	deflateTypeOffset, deflateTypeWidth   = 1, 2  // BTYPE
	deflateHLITOffset, deflateHLITWidth   = 3, 5  // the number of literal and length codes, minus 257
	deflateHDISTOffset, deflateHDISTWidth = 8, 5  // the number of distance codes, minus 1
	deflateHCLENOffset, deflateHCLENWidth = 13, 4 // the number of code length codes, minus 4

	// The lengths of the code length codes follow HCLEN.
	deflateCodeLengthsOffset = 17
	deflateCodeLengthWidth   = 3

	deflateTypeDynamic        = 2
	deflateMaxHLIT            = 29
	deflateMaxHDIST           = 29
	deflateMinCodeLengthCodes = 4
	deflateMaxCodeLength      = 7
)

// deflateRatio returns the ratio of a stretch from the middle of a gzip stream.
//
// It searches bit by bit for the start of a block, and decodes from there. The block's matches refer to earlier
// data that was not downloaded. The lengths of the matches do not depend on that data, so zeros are used instead.
func deflateRatio(stretch []byte) float64 {
	window := make([]byte, deflateWindow)
	inflater := flate.NewReader(nil)
	var compressed, unpacked, work int64

	for bit := 0; bit/8+minDeflateRun < len(stretch) && work < maxStretchWork; bit++ {
		if !startsDynamicBlock(stretch, bit) {
			continue
		}
		input := newBitReader(stretch, bit)
		_ = inflater.(flate.Resetter).Reset(input, window)
		// An error is the normal end: the stretch is cut off, or the bit shift has misaligned a stored block.
		written, _ := io.Copy(io.Discard, io.LimitReader(inflater, maxSampleOutput))
		work += deflateWindow + written

		read := input.Size() - int64(input.Len())
		if read >= minDeflateRun || written == maxSampleOutput {
			compressed += read
			unpacked += written
			bit += 8 * int(read-1)
		}
	}

	// If less than a quarter of the stretch was decoded, assume that the rest is in stored (uncompressed) blocks.
	// Otherwise ignore the rest, which is probably the end of a block that began before the stretch.
	length := int64(len(stretch))
	if compressed < length/4 {
		stored := length - compressed
		compressed += stored
		unpacked += stored
	}
	return float64(unpacked) / float64(compressed)
}

// startsDynamicBlock reports whether the data at a bit offset looks like the header of a block
// with dynamic Huffman codes.
func startsDynamicBlock(data []byte, bit int) bool {
	header := bitsAt(data, bit)
	if bitField(header, deflateTypeOffset, deflateTypeWidth) != deflateTypeDynamic {
		return false
	}
	if bitField(header, deflateHLITOffset, deflateHLITWidth) > deflateMaxHLIT {
		return false
	}
	if bitField(header, deflateHDISTOffset, deflateHDISTWidth) > deflateMaxHDIST {
		return false
	}

	// The Huffman code for the code lengths must be complete: the sum of 2^-length over all of its codes must be 1.
	// The sum is multiplied by complete, so that it is an integer.
	const complete = 1 << deflateMaxCodeLength
	count := bitField(header, deflateHCLENOffset, deflateHCLENWidth) + deflateMinCodeLengthCodes
	lengths := bitsAt(data, bit+deflateCodeLengthsOffset)
	sum := 0
	for i := range count {
		length := bitField(lengths, i*deflateCodeLengthWidth, deflateCodeLengthWidth)
		if length > 0 {
			sum += complete >> length
		}
	}
	return sum == complete
}
