package estimate

import (
	"bytes"
	"compress/flate"
	"encoding/binary"
	"io"
)

const (
	// deflateHistory is how far back a match can reach.
	deflateHistory = 32 << 10
	// minDeflateRun is more than random bytes decode to, had they passed for a block's header.
	minDeflateRun = 2 << 10
)

// deflateRatio returns how far a stretch from the middle of a gzip stream
// expands. The matches in a block refer to bytes that were not read, but their
// lengths do not depend on those, so any history will do.
func deflateRatio(stretch []byte) float64 {
	var (
		history       = make([]byte, deflateHistory)
		inflater      = flate.NewReader(nil)
		in, out, work int64
	)
	for bit := 0; bit/8+minDeflateRun < len(stretch) && work < maxStretchWork; bit++ {
		if !startsDynamicBlock(stretch, bit) {
			continue
		}
		input := &bitReader{Reader: bytes.NewReader(stretch[bit/8+1:]), held: stretch[bit/8], skip: bit % 8}
		_ = inflater.(flate.Resetter).Reset(input, history)
		// It ends in an error: the stretch is cut off, or a stored block no longer lies on a byte.
		written, _ := io.Copy(io.Discard, io.LimitReader(inflater, maxSampleOutput))
		work += deflateHistory + written
		if read := input.Size() - int64(input.Len()); read >= minDeflateRun || written == maxSampleOutput {
			in, out = in+read, out+written
			bit += 8 * int(read-1)
		}
	}
	// The rest is stored as it is, unless it is the end of a block that began earlier.
	if stored := int64(len(stretch)) - in; in < int64(len(stretch))/4 {
		in, out = in+stored, out+stored
	}
	return float64(out) / float64(in)
}

// startsDynamicBlock checks a block's first fields against RFC 1951, 3.2.7.
func startsDynamicBlock(data []byte, bit int) bool {
	field := func(offset int) uint64 {
		return binary.LittleEndian.Uint64(data[(bit+offset)/8:]) >> ((bit + offset) % 8)
	}
	header := field(0)
	blockType, literals, distances, lengths := header>>1&3, header>>3&31, header>>8&31, header>>13&15+4
	if blockType != 2 || literals > 29 || distances > 29 {
		return false
	}
	// The code for the code lengths must be complete.
	const complete = 1 << 7
	sum := 0
	for codes := field(17); lengths > 0; lengths, codes = lengths-1, codes>>3 {
		if length := codes & 7; length > 0 {
			sum += complete >> length
		}
	}
	return sum == complete
}

// bitReader reads a stream that begins skip bits into the byte held.
type bitReader struct {
	*bytes.Reader

	held byte
	skip int
}

func (r *bitReader) ReadByte() (byte, error) {
	next, err := r.Reader.ReadByte()
	shifted := r.held>>r.skip | next<<(8-r.skip)
	r.held = next
	return shifted, err
}

func (r *bitReader) Read(p []byte) (n int, err error) {
	for ; n < len(p); n++ {
		if p[n], err = r.ReadByte(); err != nil {
			break
		}
	}
	return n, err
}
