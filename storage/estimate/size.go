package estimate

import "math"

const (
	// blockSize is that of ext4 and XFS as they are usually made.
	blockSize    = 4096
	tarBlockSize = 512
	// gzipWrap is the modulus of the size in a gzip trailer.
	gzipWrap = 1 << 32

	// softwareRatio is how far compressed programs and libraries expand, at
	// the upper end. It stands in where nothing could be measured.
	softwareRatio = 3
	// maxOverhead bounds the block rounding assumed of files that were not seen.
	maxOverhead = 0.10
	// bytesPerInode likewise bounds their number; it is mkfs.ext4's own guess.
	bytesPerInode = 16 << 10
)

// Footprint is the room that an unpacked layer takes.
type Footprint struct {
	Bytes, Inodes int64
}

// observation is what could be learnt of a layer. All of it is the publisher's word.
type observation struct {
	compressed int64
	// declared is the size of the tar stream, where that is stated outright.
	declared int64
	// trailer is gzip's last field: the last member's size, modulo 4 GiB.
	trailer *uint32
	sample  sample
}

// sample is the beginning of a layer.
type sample struct {
	// in compressed bytes gave out bytes of tar.
	in, out int64
	// The entries that start there span tarBytes of tar, and take diskBytes.
	entries, tarBytes, diskBytes int64
}

// tarSize returns the size of the unpacked stream.
func (o observation) tarSize() int64 {
	if o.declared > 0 {
		return min(o.declared, maxLayerSize)
	}
	// A layer's beginning says little of the rest, so it is trusted only within
	// the range that real layers keep to.
	ratio := float64(softwareRatio)
	if o.sample.in > 0 {
		ratio = min(max(float64(o.sample.out)/float64(o.sample.in), 1), softwareRatio)
	}
	expected := o.sample.out + int64(ratio*float64(o.compressed-o.sample.in))
	// Deflate adds a few bytes at most, and the sample proves its own share.
	least := max(o.compressed-o.compressed/100-tarBlockSize, o.sample.out)
	if o.trailer == nil || *o.trailer%tarBlockSize != 0 {
		return expected
	}
	size := int64(*o.trailer)
	size += gzipWrap * int64(max(math.Round(float64(expected-size)/gzipWrap), 0))
	if size >= gzipWrap && size > o.sample.out+softwareRatio*o.compressed {
		size -= gzipWrap
	}
	if size >= least {
		return size
	}
	// Either it has wrapped once more, or it is only the last of several members.
	if size += gzipWrap; size <= softwareRatio*expected {
		return size
	}
	return expected
}

func (o observation) footprint() Footprint {
	size := o.tarSize()
	seen := o.sample
	overhead, density := maxOverhead, 1.0/bytesPerInode
	if seen.tarBytes > 0 && seen.tarBytes <= size {
		overhead = min(max(float64(seen.diskBytes)/float64(seen.tarBytes)-1, 0), overhead)
		density = min(float64(seen.entries)/float64(seen.tarBytes), density)
	} else {
		seen = sample{}
	}
	unseen := float64(size - seen.tarBytes)
	// A snapshot has two directories of its own.
	return Footprint{
		Bytes:  seen.diskBytes + int64(unseen*(1+overhead)) + 2*blockSize,
		Inodes: seen.entries + int64(unseen*density) + 2,
	}
}

func roundUp(n, unit int64) int64 { return (n + unit - 1) / unit * unit }
