package estimate

import (
	"bytes"
	"encoding/binary"
)

// Both deflate and zstd number the bits of a header from the least significant bit of its first byte.

// bitsAt returns at least 57 bits of data, starting at a bit offset. The data must have 8 bytes from there on.
func bitsAt(data []byte, bit int) uint64 {
	return binary.LittleEndian.Uint64(data[bit/8:]) >> (bit % 8)
}

// bitField returns the field of a header that starts at a bit offset and is width bits wide.
func bitField(header uint64, offset, width int) int {
	mask := uint64(1)<<width - 1
	return int((header >> offset) & mask)
}

// bitReader reads the bytes of a stream that does not start on a byte boundary.
type bitReader struct {
	// Reader has the input after current.
	*bytes.Reader

	// current is the input byte in which the next output byte starts.
	current byte
	// shift is the number of low bits of current that come before the next output byte.
	shift int
}

// newBitReader returns a reader for the stream that starts at a bit offset in data.
func newBitReader(data []byte, bit int) *bitReader {
	return &bitReader{
		Reader:  bytes.NewReader(data[bit/8+1:]),
		current: data[bit/8],
		shift:   bit % 8,
	}
}

func (r *bitReader) ReadByte() (byte, error) {
	next, err := r.Reader.ReadByte()
	shifted := r.current>>r.shift | next<<(8-r.shift)
	r.current = next
	return shifted, err
}

func (r *bitReader) Read(p []byte) (int, error) {
	for i := range p {
		var err error
		p[i], err = r.ReadByte()
		if err != nil {
			return i, err
		}
	}
	return len(p), nil
}
