package estimate

import (
	"encoding/binary"
	"sync"

	"github.com/klauspost/compress/zstd"
)

// The format is that of RFC 8878.
const (
	zstdMaxBlock    = 128 << 10
	zstdBlockHeader = 3
	// zstdHistory is how far back a match reaches at the usual levels.
	zstdHistory = 8 << 20
	// zstdLookahead covers a block's header, that of its literals, their code and their jump table.
	zstdLookahead = zstdBlockHeader + 5 + 128 + 6 + 2
	// matchBytes is about what each byte of a block's sequences unpacks to.
	matchBytes = 8

	zstdRaw, zstdRLE, zstdCompressed, zstdTreeless = 0, 1, 2, 3
)

// zstdRatio returns how far a stretch from the middle of a zstd stream expands.
func zstdRatio(stretch []byte) float64 {
	var in, out int
	replays := replayBudget(maxStretchWork / zstdMaxBlock)
	for at, follows := 0, false; at+zstdLookahead <= len(stretch); {
		block := parseZstdBlock(stretch[at:])
		if !block.valid || !follows && !block.startsChain(stretch[at:], &replays) {
			at, follows = at+1, false
			continue
		}
		in, out = in+block.length, out+block.output(stretch[at:], &replays)
		at, follows = at+block.length, !block.last
	}
	// Only a block that hardly shrinks is as long as the stretch.
	if in == 0 {
		return 1
	}
	return float64(out) / float64(in)
}

type zstdBlock struct {
	kind int
	last bool
	// length is what the block takes in the stream, and size what its header states.
	length, size int
	// literals is their number, and sequences the offset of the section after them.
	literals, sequences int
	// Random bytes are often valid, and about one place in ten million unmistakable.
	valid, unmistakable bool
}

func parseZstdBlock(data []byte) zstdBlock {
	header := int(binary.LittleEndian.Uint32(data) & (1<<24 - 1))
	b := zstdBlock{last: header&1 == 1, kind: header >> 1 & 3, size: header >> 3}
	b.length, b.valid = zstdBlockHeader+b.size, b.size > 0 && b.size <= zstdMaxBlock
	switch {
	case !b.valid:
	case b.kind == zstdRaw:
		b.unmistakable = !b.last && b.size == zstdMaxBlock
	case b.kind == zstdRLE:
		b.length = zstdBlockHeader + 1
	case b.kind == zstdCompressed:
		b.parseLiterals(data)
	default:
		b.valid = false
	}
	return b
}

func (b *zstdBlock) parseLiterals(data []byte) {
	fields := int(binary.LittleEndian.Uint64(data[zstdBlockHeader:]) & (1<<40 - 1))
	kind, format := fields&3, fields>>2&3
	if kind == zstdRaw || kind == zstdRLE {
		headerSize := [...]int{1, 2, 1, 3}[format]
		b.literals = fields & (1<<(8*headerSize) - 1) >> [...]int{3, 4, 3, 4}[format]
		b.sequences = zstdBlockHeader + headerSize + [...]int{b.literals, 1}[kind]
		b.valid = b.sequences < b.length
		return
	}
	width := [...]int{10, 10, 14, 18}[format]
	packed, start := fields>>(4+width)&(1<<width-1), zstdBlockHeader+(4+2*width)/8
	b.literals, b.sequences = fields>>4&(1<<width-1), start+packed
	b.valid = b.sequences < b.length && b.literals <= zstdMaxBlock
	if !b.valid || format == 0 || packed > b.literals || packed < b.literals/8 {
		return
	}
	if code := int(data[start]); kind == zstdCompressed && code < 128 {
		start += 1 + code
	} else if kind == zstdCompressed {
		start += 1 + (code-126)/2
	}
	// Four streams hold as many literals each, so they are of about one length.
	const tolerance = 4
	quarter := (b.sequences - start - 6) / 4
	b.unmistakable = quarter > 0
	last := 4 * quarter
	near := func(n int) bool { return max(n-quarter, quarter-n) <= min(quarter/tolerance, 2<<10) }
	for i := range 3 {
		stream := int(binary.LittleEndian.Uint16(data[start+2*i:]))
		b.unmistakable, last = b.unmistakable && near(stream), last-stream
	}
	b.unmistakable = b.unmistakable && near(last)
}

// startsChain reports whether a block is surely one, with no block before it to say so.
func (b zstdBlock) startsChain(data []byte, replays *replayBudget) bool {
	if b.last || b.length+zstdLookahead > len(data) {
		return b.unmistakable
	}
	if !parseZstdBlock(data[b.length:]).valid {
		return false
	}
	if b.unmistakable || b.kind != zstdCompressed {
		return b.unmistakable
	}
	if next := parseZstdBlock(data[b.length:]); next.kind == zstdCompressed && !next.last && b.length+next.length+zstdLookahead <= len(data) {
		if third := parseZstdBlock(data[b.length+next.length:]); third.valid && third.kind == zstdCompressed && !third.last {
			return true
		}
	}
	size, known := replays.replay(b, data)
	return known && size > max(b.literals, b.length)
}

// output returns the size that a block unpacks to.
func (b zstdBlock) output(data []byte, replays *replayBudget) int {
	if b.kind != zstdCompressed {
		return b.size
	}
	if size, known := replays.replay(b, data); known {
		return size
	}
	return min(b.literals+matchBytes*(b.length-b.sequences-1), zstdMaxBlock)
}

// replayer is how many more blocks may be decoded.
type replayBudget int

// replay has a decoder run the block's matches on zeros, which fails where the
// block is cut off or reuses the tables of an earlier one.
func (left *replayBudget) replay(b zstdBlock, data []byte) (size int, known bool) {
	if b.length > len(data) || *left == 0 {
		return 0, false
	}
	*left--
	sequences := data[b.sequences:b.length]
	// The magic number; a dictionary ID of one byte; a window of 128 KiB; the ID.
	frame := []byte{0x28, 0xb5, 0x2f, 0xfd, 1, 7 << 3, zerosID}
	frame = appendUint24(frame, (4+len(sequences))<<3|zstdCompressed<<1|1)
	frame = append(appendUint24(frame, b.literals<<4|3<<2|zstdRLE), 0)
	decoder, err := blockDecoder()
	if err != nil {
		return 0, false
	}
	buffer := blockBuffers.Get().(*[2 * zstdMaxBlock]byte)
	defer blockBuffers.Put(buffer)
	unpacked, err := decoder.DecodeAll(append(frame, sequences...), buffer[:0])
	return len(unpacked), err == nil
}

var blockBuffers = sync.Pool{New: func() any { return new([2 * zstdMaxBlock]byte) }}

const zerosID = 1

// zeros stands for all that came before a block. Never written, it takes no memory.
var zeros [zstdHistory]byte

var blockDecoder = sync.OnceValues(func() (*zstd.Decoder, error) {
	return zstd.NewReader(nil, zstd.WithDecoderConcurrency(1), zstd.WithDecoderLowmem(true), zstd.WithDecoderDictRaw(zerosID, zeros[:]))
})

func appendUint24(data []byte, n int) []byte { return append(data, byte(n), byte(n>>8), byte(n>>16)) }
