package estimate

import (
	"math"
	"slices"
)

const (
	// blockSize is that of ext4 and XFS as they are usually made.
	blockSize    = 4096
	tarBlockSize = 512
	// gzipWrap is the modulus of the size in a gzip trailer.
	gzipWrap = 1 << 32

	// softwareRatio stands in for a layer that cannot be looked into.
	softwareRatio = 3
	// Weights and files that are compressed already stay under denseRatio.
	denseRatio = 1.6
	// A codec's typical ratio counts for up to typicalWeight stretches, and is good to within typicalSpread.
	typicalWeight = 8
	typicalSpread = 0.5
	// With fewer than fewStretches, their spread means nothing.
	fewStretches = 4
	// maxRatio is more than any large layer of real files expands.
	maxRatio = 10

	// maxOverhead is the block rounding assumed of software that was not seen.
	maxOverhead = 0.16
	// bytesPerInode likewise gives the number of its files; it is mkfs.ext4's own guess.
	bytesPerInode = 16 << 10
	// leastShare is how much of an estimate from samples a layer is sure to take.
	leastShare = 0.7
)

// Footprint is the room that an unpacked layer takes.
type Footprint struct {
	Bytes  int64 `json:"bytes"`
	Inodes int64 `json:"inodes"`
}

// Basis says where a layer's unpacked size comes from.
type Basis string

// The bases, from the surest down.
const (
	Measured Basis = "measured" // by an earlier pull on this node
	Stated   Basis = "stated"   // by an annotation, a frame header, or the size of a plain tar
	Trailer  Basis = "trailer"  // of gzip
	Sampled  Basis = "sampled"
	Typical  Basis = "typical"
)

// observation is what could be learnt of a layer. All of it is the publisher's word.
type observation struct {
	codec      *codec
	compressed int64
	// declared is the size of the tar stream, where that is stated outright.
	declared int64
	// trailer is gzip's last field: the last member's size, modulo 4 GiB.
	trailer *uint32
	// firstFrame is the size that a zstd layer's first frame states.
	firstFrame int64
	headSample headSample
	// ratios are how far stretches from all over the layer expand.
	ratios []float64
}

// tarSize returns the size of the unpacked stream.
func (o observation) tarSize() (int64, Basis) {
	if o.declared > 0 {
		return min(o.declared, maxLayerSize), Stated
	}
	ratio, uncertainty := o.ratio()
	expected := max(int64(ratio*float64(o.compressed)), o.headSample.out)
	// Compression adds a few bytes at most, and the head proves its own share.
	least := max(o.compressed-o.compressed/100-tarBlockSize, o.headSample.out)
	// A size far under what was sampled is that of one member or frame among several.
	if len(o.ratios) >= fewStretches {
		least = max(least, int64(float64(expected)*min(1-3*uncertainty, 0.7)))
	}
	if o.firstFrame >= least && o.firstFrame > 0 {
		return o.firstFrame, Stated
	}
	if o.trailer != nil && *o.trailer%tarBlockSize == 0 {
		size := int64(*o.trailer)
		size += gzipWrap * int64(max(math.Round(float64(expected-size)/gzipWrap), 0))
		if size < least {
			size += gzipWrap
		}
		// Unwrapped, a trailer is the least that the layer holds. Wrapped, it needs the samples' support.
		if size >= least && (size < gzipWrap || float64(size) <= float64(expected)*(1.1+min(3*uncertainty, 1))) {
			return size, Trailer
		}
	}
	if len(o.ratios) == 0 && o.headSample.in == 0 {
		return expected, Typical
	}
	return expected, Sampled
}

// ratio returns how far the layer expands, and the relative standard error of that.
func (o observation) ratio() (ratio, uncertainty float64) {
	ratios := o.ratios
	switch {
	case o.codec == nil:
		return softwareRatio, 1
	case len(ratios) == 0 && o.headSample.in == 0:
		return o.codec.typical, 1
	case len(ratios) == 0:
		ratios = []float64{o.headSample.ratio()}
	}
	// A rare run of zeros must not stand for a whole share of the layer.
	limit := max(maxRatio, slices.Sorted(slices.Values(ratios))[(len(ratios)-1)/2])
	var dense, software, softwareCount, squares float64
	for _, r := range ratios {
		r = min(max(r, 1), limit)
		if squares += r * r; r < denseRatio {
			dense += r
		} else {
			software, softwareCount = software+r, softwareCount+1
		}
	}
	count := float64(len(ratios))
	mean, uncertainty := (dense+software)/count, 1.0
	if count > 1 {
		uncertainty = math.Sqrt(max(squares/count-mean*mean, 0)/(count-1)) / mean
	}
	// Software varies much within a layer and less between layers, so the more a
	// few stretches of it differ, the less they say against the typical ratio.
	weight := float64(typicalWeight)
	if len(ratios) >= fewStretches {
		spread := uncertainty * mean * math.Sqrt(count)
		weight = min(weight, spread*spread/(typicalSpread*typicalSpread))
	}
	if softwareCount > 0 {
		software = softwareCount * (software + weight*o.codec.typical) / (softwareCount + weight)
	}
	return (dense + software) / count, uncertainty
}

// settled reports whether more stretches would change little.
func (o observation) hasEnoughStretches() bool {
	if len(o.ratios) == 0 {
		return false
	}
	_, uncertainty := o.ratio()
	return o.isExact() || uncertainty < wantedError
}

// sure reports whether the size is stated, or is a trailer that cannot have wrapped.
func (o observation) isExact() bool {
	size, basis := o.tarSize()
	return basis == Stated || basis == Trailer && size < gzipWrap && size+gzipWrap > maxRatio*o.compressed
}

// layerSize is what an observation comes to.
type layerSize struct {
	likely, least Footprint
	basis         Basis
}

func (o observation) layerSize() layerSize {
	size, basis := o.tarSize()
	seen := o.headSample
	if seen.tarBytes > size {
		seen = headSample{}
	}
	// Headers and padding compress well, so a layer that does not has few files.
	ratio := float64(size) / float64(max(o.compressed, 1))
	share := min(max(ratio-1, 0.02)/2, 1.5)
	if o.codec == plainCodec && (len(o.ratios) == 0 || slices.Max(o.ratios) > 1) {
		share = 1
	}
	overhead, density := share*maxOverhead, share/bytesPerInode
	extrapolated := o.headIsTypical(ratio) && seen.tarBytes > 0
	if extrapolated {
		overhead = float64(seen.diskBytes)/float64(seen.tarBytes) - 1
		density = float64(seen.entries) / float64(seen.tarBytes)
	}
	unseen := float64(size - seen.tarBytes)
	// A snapshot has two directories of its own.
	likely := Footprint{
		// A sparse file takes any amount of the disk, and none of the tar.
		Bytes:  min(seen.diskBytes, maxLayerSize) + int64(min(unseen*(1+overhead), maxLayerSize)) + 2*blockSize,
		Inodes: seen.entries + int64(unseen*density) + 2,
	}
	least := Footprint{Bytes: int64(leastShare * float64(likely.Bytes)), Inodes: seen.entries + 2}
	if extrapolated && len(o.ratios) >= fewStretches {
		least.Inodes = int64(leastShare * float64(likely.Inodes))
	}
	switch {
	case basis == Stated || basis == Trailer && size < gzipWrap:
		least.Bytes = max(least.Bytes, size)
	case len(o.ratios) < fewStretches:
		least.Bytes = max(o.compressed, seen.diskBytes)
	default:
		least.Bytes = max(least.Bytes, o.compressed)
	}
	least.Bytes = min(least.Bytes, likely.Bytes)
	return layerSize{likely: likely, least: least, basis: basis}
}

// headIsTypical reports whether the files at the beginning can stand for the
// rest, as in a data set. In a root filesystem they cannot.
func (o observation) headIsTypical(ratio float64) bool {
	const fewEntries = 4
	if o.headSample.entries < fewEntries || o.headSample.in == 0 {
		return false
	}
	head := o.headSample.ratio()
	if o.codec == plainCodec {
		if len(o.ratios) < fewStretches {
			return false
		}
		head = fileDensity(o.headSample.entries, o.headSample.out)
		ratio = head
	}
	alike := func(r float64) bool { return math.Abs(r/head-1) < 0.15 }
	return alike(ratio) && !slices.ContainsFunc(o.ratios, func(r float64) bool { return !alike(r) })
}

func roundUp(n, unit int64) int64 { return (n + unit - 1) / unit * unit }
