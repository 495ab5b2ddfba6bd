package estimate

import (
	"math"
	"slices"
)

const (
	// blockSize is the default block size of ext4 and XFS.
	blockSize    = 4096
	tarBlockSize = 512
	// snapshotDirs is the number of directories that a snapshot has in addition to the layer's files.
	snapshotDirs = 2

	// softwareOverhead is the fraction of extra disk space that software is assumed to need,
	// because files take whole blocks.
	softwareOverhead = 0.16
	// bytesPerInode is the assumed mean file size of software. It is the default of mkfs.ext4.
	bytesPerInode = 16 << 10
	// lowerBoundFraction is the fraction of an estimate from samples that is used as its lower bound.
	lowerBoundFraction = 0.7
)

// Footprint is the disk space that an unpacked layer takes.
type Footprint struct {
	Bytes  int64 `json:"bytes"`
	Inodes int64 `json:"inodes"`
}

// layerSize is the estimate of a layer's snapshot.
type layerSize struct {
	likely Footprint
	// least is the lower bound.
	least Footprint
	basis Basis
}

// layerSize converts the size of the tar stream into disk space and inodes. The files in the head are
// counted exactly, and the rest of the layer is estimated.
func (o observation) layerSize() layerSize {
	size, basis := o.tarSize()
	ratio := float64(size) / float64(max(o.compressedSize, 1))
	head := o.head
	if head.tarBytes > size {
		// The entries in the head claim to be larger than the whole layer, so ignore them.
		head = headSample{}
	}

	// overhead is the extra disk space, and density the number of inodes, for each byte of tar after the head.
	var overhead, density float64
	extrapolate := o.headIsRepresentative(ratio) && head.tarBytes > 0
	if extrapolate {
		overhead = float64(head.diskBytes)/float64(head.tarBytes) - 1
		density = float64(head.entries) / float64(head.tarBytes)
	} else {
		factor := o.fileCountFactor(ratio)
		overhead = factor * softwareOverhead
		density = factor / bytesPerInode
	}

	// Both terms are capped, because the head can have a sparse file: it can claim any size, yet
	// takes no space in the tar.
	restTarBytes := float64(size - head.tarBytes)
	headDiskBytes := min(head.diskBytes, maxLayerSize)
	restDiskBytes := int64(min(restTarBytes*(1+overhead), maxLayerSize))
	likely := Footprint{
		Bytes:  headDiskBytes + restDiskBytes + snapshotDirs*blockSize,
		Inodes: head.entries + int64(restTarBytes*density) + snapshotDirs,
	}

	least := Footprint{
		Bytes:  int64(lowerBoundFraction * float64(likely.Bytes)),
		Inodes: head.entries + snapshotDirs,
	}
	if extrapolate && len(o.ratios) >= minStretches {
		least.Inodes = int64(lowerBoundFraction * float64(likely.Inodes))
	}
	unwrappedTrailer := basis == Trailer && size < gzipWrap
	switch {
	case basis == Stated || unwrappedTrailer:
		least.Bytes = max(least.Bytes, size)
	case len(o.ratios) < minStretches:
		least.Bytes = max(o.compressedSize, head.diskBytes)
	default:
		least.Bytes = max(least.Bytes, o.compressedSize)
	}
	least.Bytes = min(least.Bytes, likely.Bytes)

	return layerSize{likely: likely, least: least, basis: basis}
}

// fileCountFactor estimates how many files the layer has for its size. The result is 1 for typical software.
// Tar headers and padding compress well, so a layer with a low ratio must have few files.
func (o observation) fileCountFactor(ratio float64) float64 {
	const (
		minExpansion = 0.02
		maxFactor    = 1.5
	)
	if o.codec == plainCodec {
		// The ratio of an uncompressed layer is always 1. Assume software, unless stretches were read
		// and none had a tar header.
		if len(o.ratios) == 0 || slices.Max(o.ratios) > 1 {
			return 1
		}
	}
	return min(max(ratio-1, minExpansion)/(softwareRatio-1), maxFactor)
}

// headIsRepresentative reports whether the files in the head are like the files in the rest of the layer.
// That is usually true for a data set, and false for a root filesystem.
func (o observation) headIsRepresentative(layerRatio float64) bool {
	const (
		minEntries = 4
		// tolerance is the relative difference below which two ratios are similar.
		tolerance = 0.15
	)
	if o.head.entries < minEntries || o.head.compressed == 0 {
		return false
	}

	headRatio := o.head.ratio()
	if o.codec == plainCodec {
		// In an uncompressed layer, only the file densities of the stretches can be compared with the head.
		if len(o.ratios) < minStretches {
			return false
		}
		headRatio = fileDensity(o.head.entries, o.head.unpacked)
		layerRatio = headRatio
	}

	similarToHead := func(ratio float64) bool {
		return math.Abs(ratio/headRatio-1) < tolerance
	}
	for _, ratio := range o.ratios {
		if !similarToHead(ratio) {
			return false
		}
	}
	return similarToHead(layerRatio)
}
