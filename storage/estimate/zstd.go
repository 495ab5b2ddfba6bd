package estimate

import (
	"sync"

	"github.com/klauspost/compress/zstd"
)

const (
	// zstdMagic is the start of a zstd frame.
	zstdMagic = "\x28\xb5\x2f\xfd"
	// zstdUsualWindow is the largest distance over which a match refers back at the usual compression levels.
	zstdUsualWindow = 8 << 20
	// sequencesRatio is roughly the number of bytes that each byte of a sequences section unpacks to.
	sequencesRatio = 8
	// zerosDictID is the ID under which zerosDict is registered with the decoder.
	zerosDictID = 1
)

// zstdRatio returns the ratio of a stretch from the middle of a zstd stream. It searches byte by byte for
// the start of a block, and then follows the blocks to the end of the frame or of the stretch.
func zstdRatio(stretch []byte) float64 {
	var compressed, unpacked int
	replays := replayBudget(maxStretchWork / zstdMaxBlockSize)
	// atBlockStart is set if the previous block ends at offset, so that a block must start there.
	atBlockStart := false

	for offset := 0; offset+zstdLookahead <= len(stretch); {
		data := stretch[offset:]
		block := parseZstdBlock(data)
		accepted := block.valid
		if accepted && !atBlockStart {
			accepted = block.isReal(data, &replays)
		}
		if !accepted {
			offset++
			atBlockStart = false
			continue
		}

		compressed += block.length
		unpacked += block.unpackedSize(data, &replays)
		offset += block.length
		atBlockStart = !block.last
	}

	// If no block starts in the stretch, the blocks are about as long as the stretch, so the data is hardly compressed.
	if compressed == 0 {
		return 1
	}
	return float64(unpacked) / float64(compressed)
}

// isReal reports whether a valid block that was found by searching is almost certainly a real block, and not
// other bytes that look like one. The block is at the start of data.
func (b zstdBlock) isReal(data []byte, replays *replayBudget) bool {
	if b.last || b.length+zstdLookahead > len(data) {
		// There is no next block to check.
		return b.unmistakable
	}

	second := parseZstdBlock(data[b.length:])
	if !second.valid {
		return false
	}
	if b.unmistakable {
		return true
	}
	if b.kind != zstdCompressed {
		return false
	}

	// Three compressed blocks in a row are not a coincidence.
	thirdOffset := b.length + second.length
	if second.isCompressedAndNotLast() && thirdOffset+zstdLookahead <= len(data) {
		third := parseZstdBlock(data[thirdOffset:])
		if third.isCompressedAndNotLast() {
			return true
		}
	}

	// Otherwise the block must decode, to more than its literals and more than its own length.
	size, ok := replays.replay(b, data)
	return ok && size > max(b.literalCount, b.length)
}

func (b zstdBlock) isCompressedAndNotLast() bool {
	return b.valid && b.kind == zstdCompressed && !b.last
}

// unpackedSize returns the unpacked size of the block at the start of data. For a compressed block that
// cannot be replayed, the size is an estimate.
func (b zstdBlock) unpackedSize(data []byte, replays *replayBudget) int {
	if b.kind != zstdCompressed {
		return b.size
	}
	if size, ok := replays.replay(b, data); ok {
		return size
	}
	// The first byte of the section belongs to its header.
	sequencesSize := b.length - b.sequencesOffset - 1
	return min(b.literalCount+sequencesRatio*sequencesSize, zstdMaxBlockSize)
}

// replayBudget is the number of blocks that may still be decoded for one stretch.
type replayBudget int

// replay finds the exact unpacked size of the compressed block at the start of data. It decodes the block's sequences
// with zeros in place of the literals and of all earlier data, which does not change the size. It returns false if
// the budget is used up, if the block is cut off, or if the block reuses the FSE tables of an earlier block.
func (r *replayBudget) replay(block zstdBlock, data []byte) (size int, ok bool) {
	if block.length > len(data) || *r == 0 {
		return 0, false
	}
	*r--

	frame := replayFrame(block.literalCount, data[block.sequencesOffset:block.length])
	decoder, err := replayDecoder()
	if err != nil {
		return 0, false
	}
	buffer := replayBuffers.Get().(*replayBuffer)
	defer replayBuffers.Put(buffer)
	unpacked, err := decoder.DecodeAll(frame, buffer[:0])
	return len(unpacked), err == nil
}

// replayFrame builds a zstd frame with one compressed block. The block has literalCount zeros as its
// literals, and the given sequences section.
func replayFrame(literalCount int, sequences []byte) []byte {
	const (
		// oneByteDictID is the Frame_Header_Descriptor of a frame that has a window descriptor and a
		// Dictionary_ID of one byte.
		oneByteDictID = 1
		// threeByteHeader is the Size_Format of RLE literals whose header has three bytes.
		threeByteHeader = 3
		// literalsSectionSize covers that header and the one byte that is repeated.
		literalsSectionSize = 4
	)
	contentSize := literalsSectionSize + len(sequences)
	blockHeader := contentSize<<zstdBlockSizeOffset | zstdCompressed<<zstdBlockTypeOffset | zstdLastBlockFlag
	literalsHeader := literalCount<<zstdLiteralsSizeOffset | threeByteHeader<<zstdSizeFormatOffset | zstdRLE

	frame := append([]byte(zstdMagic), oneByteDictID, zstdWindow128KiB, zerosDictID)
	frame = appendUint24(frame, blockHeader)
	frame = appendUint24(frame, literalsHeader)
	frame = append(frame, 0) // the repeated literal
	return append(frame, sequences...)
}

// appendUint24 appends the low three bytes of n, in little-endian order.
func appendUint24(data []byte, n int) []byte {
	return append(data, byte(n), byte(n>>8), byte(n>>16))
}

// replayBuffer receives the output of one replayed block.
type replayBuffer [2 * zstdMaxBlockSize]byte

var replayBuffers = sync.Pool{New: func() any { return new(replayBuffer) }}

// zerosDict is the dictionary that replaces the data before a replayed block. It is never written, so the
// kernel allocates no memory for it.
var zerosDict [zstdUsualWindow]byte

// replayDecoder returns the decoder for replayed blocks, and creates it on the first call.
var replayDecoder = sync.OnceValues(func() (*zstd.Decoder, error) {
	return zstd.NewReader(nil,
		zstd.WithDecoderConcurrency(1),
		zstd.WithDecoderLowmem(true),
		zstd.WithDecoderDictRaw(zerosDictID, zerosDict[:]),
	)
})
