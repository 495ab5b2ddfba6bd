package estimate

import "encoding/binary"

// This file parses the headers of zstd blocks, as specified in RFC 8878. A compressed block has two sections: the
// literals, which are the bytes that are not copied from earlier data, and the sequences, which describe the matches.

const (
	zstdMaxBlockSize = 128 << 10

	// Values of a frame's Window_Descriptor. Its upper five bits are an exponent: the window is 1 KiB << exponent.
	zstdWindow128KiB = 7 << 3
	zstdWindow1MiB   = 10 << 3
)

// The Block_Header. Offsets and widths are in bits.
const (
	zstdBlockHeaderSize = 3

	zstdLastBlockFlag                       = 1
	zstdBlockTypeOffset, zstdBlockTypeWidth = 1, 2
	zstdBlockSizeOffset, zstdBlockSizeWidth = 3, 21
)

// The Literals_Section_Header. Offsets and widths are in bits. The widths of its sizes depend on the Size_Format.
const (
	zstdMaxLiteralsHeaderSize = 5

	zstdLiteralsTypeOffset, zstdLiteralsTypeWidth = 0, 2
	zstdSizeFormatOffset, zstdSizeFormatWidth     = 2, 2
	zstdLiteralsSizeOffset                        = 4
)

// The values of Block_Type and of Literals_Block_Type. The remaining value, 3, is reserved for blocks. For literals
// it means "treeless": the literals are compressed with the Huffman tree of an earlier block.
const (
	zstdRaw        = 0
	zstdRLE        = 1
	zstdCompressed = 2
)

const (
	zstdMaxHuffmanTreeSize = 128
	// Huffman-coded literals are in one stream or in zstdStreams streams. In the second case, a jump table has
	// the length of each stream except the last.
	zstdStreams            = 4
	zstdJumpTableEntrySize = 2
	zstdJumpTableSize      = (zstdStreams - 1) * zstdJumpTableEntrySize

	// zstdLookahead is the number of bytes that parseZstdBlock needs: everything up to the end of the jump table,
	// and two spare bytes.
	zstdLookahead = zstdBlockHeaderSize + zstdMaxLiteralsHeaderSize + zstdMaxHuffmanTreeSize + zstdJumpTableSize + 2
)

// zstdBlock is the result of parsing some bytes as the start of a block. They may not really be a block.
type zstdBlock struct {
	// kind is the Block_Type.
	kind int
	// last is set for the last block of a frame.
	last bool
	// size is the Block_Size in the header.
	size int
	// length is the number of bytes that the block takes in the stream, including its header.
	length int

	// literalCount is the unpacked size of the literals of a compressed block.
	literalCount int
	// sequencesOffset is the offset of a compressed block's sequences section from the start of the block.
	sequencesOffset int

	// valid is set if the headers are consistent. Random bytes are often valid.
	valid bool
	// unmistakable is set if the headers have a pattern that random bytes have at only about one offset in ten million.
	unmistakable bool
}

// parseZstdBlock parses the headers at the start of data, which must have at least zstdLookahead bytes.
func parseZstdBlock(data []byte) zstdBlock {
	header := uint64(binary.LittleEndian.Uint32(data))
	block := zstdBlock{
		last: header&zstdLastBlockFlag != 0,
		kind: bitField(header, zstdBlockTypeOffset, zstdBlockTypeWidth),
		size: bitField(header, zstdBlockSizeOffset, zstdBlockSizeWidth),
	}
	block.length = zstdBlockHeaderSize + block.size
	block.valid = block.size > 0 && block.size <= zstdMaxBlockSize
	if !block.valid {
		return block
	}

	switch block.kind {
	case zstdRaw:
		// Encoders write incompressible data as raw blocks of the maximum size.
		block.unmistakable = !block.last && block.size == zstdMaxBlockSize
	case zstdRLE:
		// The content is one byte, which is repeated size times.
		block.length = zstdBlockHeaderSize + 1
	case zstdCompressed:
		block.parseLiterals(data)
	default:
		block.valid = false
	}
	return block
}

// parseLiterals parses the literals section of the compressed block at the start of data.
func (b *zstdBlock) parseLiterals(data []byte) {
	header := binary.LittleEndian.Uint64(data[zstdBlockHeaderSize:])
	kind := bitField(header, zstdLiteralsTypeOffset, zstdLiteralsTypeWidth)
	sizeFormat := bitField(header, zstdSizeFormatOffset, zstdSizeFormatWidth)
	if kind == zstdRaw || kind == zstdRLE {
		b.parseUncodedLiterals(header, kind, sizeFormat)
	} else {
		b.parseHuffmanLiterals(data, header, kind, sizeFormat)
	}
}

// parseUncodedLiterals parses the header of raw or RLE literals.
func (b *zstdBlock) parseUncodedLiterals(header uint64, kind, sizeFormat int) {
	// Regenerated_Size fills the rest of the header.
	var headerSize, sizeOffset int
	switch sizeFormat {
	case 0, 2:
		// Size_Format has only one bit here, so Regenerated_Size starts one bit earlier.
		headerSize = 1
		sizeOffset = zstdLiteralsSizeOffset - 1
	case 1:
		headerSize = 2
		sizeOffset = zstdLiteralsSizeOffset
	default:
		headerSize = 3
		sizeOffset = zstdLiteralsSizeOffset
	}
	b.literalCount = bitField(header, sizeOffset, 8*headerSize-sizeOffset)

	contentSize := b.literalCount
	if kind == zstdRLE {
		contentSize = 1
	}
	b.sequencesOffset = zstdBlockHeaderSize + headerSize + contentSize
	b.valid = b.sequencesOffset < b.length
}

// parseHuffmanLiterals parses the header, the Huffman tree and the jump table of compressed or treeless literals.
func (b *zstdBlock) parseHuffmanLiterals(data []byte, header uint64, kind, sizeFormat int) {
	// The header ends with Regenerated_Size and Compressed_Size, which have the same width.
	var sizeWidth int
	switch sizeFormat {
	case 0, 1:
		sizeWidth = 10
	case 2:
		sizeWidth = 14
	default:
		sizeWidth = 18
	}
	b.literalCount = bitField(header, zstdLiteralsSizeOffset, sizeWidth)
	compressedSize := bitField(header, zstdLiteralsSizeOffset+sizeWidth, sizeWidth)
	headerSize := (zstdLiteralsSizeOffset + 2*sizeWidth) / 8

	offset := zstdBlockHeaderSize + headerSize
	b.sequencesOffset = offset + compressedSize
	b.valid = b.sequencesOffset < b.length && b.literalCount <= zstdMaxBlockSize

	// Only a jump table can make the block unmistakable, and a single stream has no jump table.
	singleStream := sizeFormat == 0
	// Huffman coding needs at least one bit for each literal, and encoders use it only if it saves space.
	plausibleSize := compressedSize >= b.literalCount/8 && compressedSize <= b.literalCount
	if !b.valid || singleStream || !plausibleSize {
		return
	}

	if kind == zstdCompressed {
		offset += huffmanTreeSize(data[offset])
	}
	streamsSize := b.sequencesOffset - offset - zstdJumpTableSize
	b.unmistakable = streamsHaveSimilarLengths(data[offset:], streamsSize)
}

// huffmanTreeSize returns the length of a Huffman_Tree_Description, given its first byte.
func huffmanTreeSize(headerByte byte) int {
	// Below this value, the byte is the length of the FSE-compressed weights that follow it.
	const firstDirectValue = 128
	if headerByte < firstDirectValue {
		return 1 + int(headerByte)
	}
	// Otherwise the byte gives the number of weights, and each weight takes four bits.
	weights := int(headerByte) - (firstDirectValue - 1)
	return 1 + (weights+1)/2
}

// streamsHaveSimilarLengths reports whether a jump table divides totalSize bytes into four streams of about the same
// length. That is true in a real block, because each stream holds a quarter of the literals.
func streamsHaveSimilarLengths(jumpTable []byte, totalSize int) bool {
	// A stream may differ from the mean length by a quarter of the mean, up to maxTolerance bytes.
	const (
		toleranceDivisor = 4
		maxTolerance     = 2 << 10
	)
	mean := totalSize / zstdStreams
	if mean <= 0 {
		return false
	}
	tolerance := min(mean/toleranceDivisor, maxTolerance)
	nearMean := func(length int) bool {
		return length >= mean-tolerance && length <= mean+tolerance
	}

	lastLength := zstdStreams * mean
	for i := range zstdStreams - 1 {
		length := int(binary.LittleEndian.Uint16(jumpTable[i*zstdJumpTableEntrySize:]))
		if !nearMean(length) {
			return false
		}
		lastLength -= length
	}
	return nearMean(lastLength)
}
