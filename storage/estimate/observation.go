package estimate

import (
	"math"
	"slices"
)

// In this package, a "ratio" is the unpacked size divided by the compressed size. "Software" is data that
// compresses well, such as programs, libraries and text. "Dense" data hardly compresses: model weights,
// or files that are already compressed.
const (
	// softwareRatio is the ratio that is assumed for a layer that cannot be sampled, such as an encrypted layer.
	softwareRatio = 3
	// denseRatio separates the two kinds of data: a stretch with a lower ratio is dense, and any other is software.
	denseRatio = 1.6
	// maxRatio is higher than the ratio of any large layer of real files.
	maxRatio = 10

	// typicalWeight is the largest weight, in stretches, that a codec's typical ratio gets in
	// the mean ratio of software.
	typicalWeight = 8
	// typicalSpread is the standard deviation that is assumed for a codec's typical ratio.
	typicalSpread = 0.5
	// minStretches is the smallest number of stretches whose variance is meaningful.
	minStretches = 4
	// toleratedErrors is the number of standard errors by which a size in a header or trailer
	// may differ from the samples.
	toleratedErrors = 3

	// gzipWrap is the value at which the size in a gzip trailer wraps around to zero.
	gzipWrap = 1 << 32
)

// Basis says where a layer's unpacked size comes from.
type Basis string

// The values of Basis, from the most reliable to the least reliable.
const (
	// Measured means that an earlier pull on this node measured the size.
	Measured Basis = "measured"
	// Stated means that the size is from an annotation or a zstd frame header, or is the size of an uncompressed tar.
	Stated Basis = "stated"
	// Trailer means that the size is from the gzip trailer.
	Trailer Basis = "trailer"
	// Sampled means that the size is calculated from the ratios of samples.
	Sampled Basis = "sampled"
	// Typical means that there were no samples, so the size is calculated from a typical ratio.
	Typical Basis = "typical"
)

// observation is everything that was read about one layer. The image's publisher controls all of these
// values, and none of them is verified.
type observation struct {
	// codec is nil if the layer cannot be sampled.
	codec *codec
	// compressedSize is the size of the blob.
	compressedSize int64
	// declaredSize is the size of the tar stream if an annotation states it or the layer is not
	// compressed, and otherwise 0.
	declaredSize int64
	// trailer is the last field of a gzip blob: the unpacked size of the last gzip member, modulo 4 GiB.
	trailer *uint32
	// firstFrameSize is the unpacked size in the header of a zstd layer's first frame, or 0.
	firstFrameSize int64
	head           headSample
	// ratios has the ratio of each stretch that was read.
	ratios []float64
}

// hasSamples reports whether the head or any stretch was measured.
func (o observation) hasSamples() bool {
	return len(o.ratios) > 0 || o.head.compressed != 0
}

// tarSize returns the size of the layer's unpacked tar stream, and the source of that size.
func (o observation) tarSize() (int64, Basis) {
	if o.declaredSize > 0 {
		return min(o.declaredSize, maxLayerSize), Stated
	}

	ratio, uncertainty := o.ratio()
	expected := max(int64(ratio*float64(o.compressedSize)), o.head.unpacked)
	least := o.leastPlausibleSize(expected, uncertainty)
	if o.firstFrameSize > 0 && o.firstFrameSize >= least {
		return o.firstFrameSize, Stated
	}
	if size, ok := o.sizeFromTrailer(expected, least, uncertainty); ok {
		return size, Trailer
	}
	if !o.hasSamples() {
		return expected, Typical
	}
	return expected, Sampled
}

// leastPlausibleSize returns the smallest size that the whole tar stream can plausibly have. A smaller size in a
// zstd frame header or gzip trailer describes only one of several frames or members.
func (o observation) leastPlausibleSize(expected int64, uncertainty float64) int64 {
	// Compression makes data larger by at most 1%, plus a few bytes of headers.
	maxGrowth := o.compressedSize/100 + tarBlockSize
	// The stream is also at least as long as the part that was unpacked from the head.
	least := max(o.compressedSize-maxGrowth, o.head.unpacked)
	if len(o.ratios) < minStretches {
		return least
	}

	// However well the stretches agree, a size of this fraction of the expected size is still plausible.
	const plausibleFraction = 0.7
	fraction := min(1-toleratedErrors*uncertainty, plausibleFraction)
	return max(least, int64(float64(expected)*fraction))
}

// sizeFromTrailer returns the size of the tar stream according to the gzip trailer. Because the trailer wraps
// around, it adds the multiple of 4 GiB that gives the size closest to the expected size.
// It returns false if there is no trailer, or if the result is not plausible.
func (o observation) sizeFromTrailer(expected, least int64, uncertainty float64) (int64, bool) {
	// A whole tar stream is a multiple of the tar block size.
	if o.trailer == nil || *o.trailer%tarBlockSize != 0 {
		return 0, false
	}

	size := int64(*o.trailer)
	wraps := int64(max(math.Round(float64(expected-size)/gzipWrap), 0))
	size += gzipWrap * wraps
	if size < least {
		size += gzipWrap
	}
	if size < least {
		return 0, false
	}
	// The layer holds at least as much as the trailer itself says.
	if size < gzipWrap {
		return size, true
	}

	// The number of wraps is a guess, so the size must not be much larger than the samples suggest.
	const baseTolerance = 1.1
	largest := float64(expected) * (baseTolerance + min(toleratedErrors*uncertainty, 1))
	return size, float64(size) <= largest
}

// ratio returns the estimated ratio of the whole layer, and the relative standard error of that estimate.
func (o observation) ratio() (ratio, uncertainty float64) {
	if o.codec == nil {
		return softwareRatio, 1
	}
	if !o.hasSamples() {
		return o.codec.typicalRatio, 1
	}
	ratios := o.ratios
	if len(ratios) == 0 {
		ratios = []float64{o.head.ratio()}
	}

	// Each stretch represents a large part of the layer. Outliers are capped, so that a stretch
	// that happens to hit a rare run of zeros does not inflate the estimate.
	median := slices.Sorted(slices.Values(ratios))[(len(ratios)-1)/2]
	limit := max(maxRatio, median)

	var denseSum, softwareSum, softwareCount, sumOfSquares float64
	for _, r := range ratios {
		r = min(max(r, 1), limit)
		sumOfSquares += r * r
		if r < denseRatio {
			denseSum += r
		} else {
			softwareSum += r
			softwareCount++
		}
	}

	count := float64(len(ratios))
	mean := (denseSum + softwareSum) / count
	uncertainty = 1
	if count > 1 {
		variance := max(sumOfSquares/count-mean*mean, 0)
		uncertainty = math.Sqrt(variance/(count-1)) / mean
	}

	// The ratio of software varies a lot within a layer, and less between layers. So the mean of the software
	// stretches is moved towards the codec's typical ratio: the more the stretches differ, the further.
	weight := float64(typicalWeight)
	if len(ratios) >= minStretches {
		spread := uncertainty * mean * math.Sqrt(count)
		weight = min(weight, spread*spread/(typicalSpread*typicalSpread))
	}
	if softwareCount > 0 {
		softwareSum = softwareCount * (softwareSum + weight*o.codec.typicalRatio) / (softwareCount + weight)
	}
	return (denseSum + softwareSum) / count, uncertainty
}

// hasEnoughStretches reports whether reading more stretches would hardly change the estimate.
func (o observation) hasEnoughStretches() bool {
	if len(o.ratios) == 0 {
		return false
	}
	_, uncertainty := o.ratio()
	return o.isExact() || uncertainty < targetUncertainty
}

// isExact reports whether the size of the tar stream is stated, or comes from a gzip trailer that
// cannot have wrapped around.
func (o observation) isExact() bool {
	size, basis := o.tarSize()
	if basis == Stated {
		return true
	}
	if basis != Trailer || size >= gzipWrap {
		return false
	}
	// If the trailer had wrapped around, the layer's ratio would be above maxRatio.
	return size+gzipWrap > maxRatio*o.compressedSize
}
