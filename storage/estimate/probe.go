package estimate

import (
	"context"
	"encoding/binary"
	"math"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/errgroup"
)

const (
	// budgetFraction sets the read budget: the fraction of a blob that all of its samples together may download.
	budgetFraction = 0.009

	// The head gets the budget divided by headBudgetDivisor, up to maxHeadSize. If that is less than
	// minHeadSize, the head is not read.
	headBudgetDivisor = 6
	minHeadSize       = 2 << 10
	maxHeadSize       = 160 << 10

	// gzipTrailerSize is the length of ISIZE, the last field of a gzip member.
	gzipTrailerSize = 4

	// Stretches are read in rounds, until the relative standard error of their mean ratio is below
	// targetUncertainty, or maxStretches have been read.
	stretchesPerRound = 8
	maxStretches      = 64
	targetUncertainty = 0.04

	// maxStretchWork limits the bytes that are unpacked for one stretch, even if the stretch is malicious.
	maxStretchWork = 64 << 20
)

// probe samples a layer: it reads the head, the gzip trailer and some stretches. If a read fails, probe
// returns the error together with what it has observed so far.
func (e *Estimator) probe(ctx context.Context, read rangeReader, blob descriptor) (observation, error) {
	observed := observation{
		codec:          codecOf(blob.MediaType),
		compressedSize: blob.Size,
		declaredSize:   blob.Annotations.declaredSize(),
	}
	if observed.codec == nil {
		return observed, nil
	}

	var err error
	budget := int64(budgetFraction * float64(blob.Size))
	headSize := min(budget/headBudgetDivisor, maxHeadSize)
	if headSize >= minHeadSize {
		budget -= headSize
		err = read(ctx, 0, headSize, func(head []byte) {
			// containerd detects the compression from the content, for every media type except this one.
			if blob.MediaType != ocispec.MediaTypeImageLayer {
				observed.codec = codecOfContent(head)
			}
			e.decodeMu.Lock()
			defer e.decodeMu.Unlock()
			observed.examineHead(head)
		})
	}
	// The size of an uncompressed layer is known even if the head could not be read.
	if observed.codec == plainCodec {
		observed.declaredSize = blob.Size
	}
	if err != nil {
		return observed, err
	}

	// With a declared size, only an uncompressed layer needs stretches: they show how many files it has.
	if observed.declaredSize > 0 && observed.codec != plainCodec {
		return observed, nil
	}

	if observed.codec == gzipCodec && blob.Size >= gzipTrailerSize {
		budget -= gzipTrailerSize
		err := read(ctx, blob.Size-gzipTrailerSize, gzipTrailerSize, func(trailer []byte) {
			observed.trailer = new(binary.LittleEndian.Uint32(trailer))
		})
		if err != nil {
			return observed, err
		}
	}

	err = e.readStretches(ctx, read, &observed, budget)
	return observed, err
}

// readStretches reads stretches, of at most budget bytes in total, and adds their ratios to observed.
// The stretches of a round are read in parallel. If one read fails, the whole round is discarded.
func (e *Estimator) readStretches(ctx context.Context, read rangeReader, observed *observation, budget int64) error {
	length := observed.codec.stretchLength
	if budget < stretchesPerRound*length {
		length /= 2
	}
	limit := int(min(budget/length, maxStretches))

	for len(observed.ratios) < limit && !observed.hasEnoughStretches() {
		done := len(observed.ratios)
		ratios := make([]float64, min(stretchesPerRound, limit-done))
		var round errgroup.Group
		for i := range ratios {
			offset := stretchOffset(done+i, observed.compressedSize-length)
			round.Go(func() error {
				return read(ctx, offset, length, func(stretch []byte) {
					e.decodeMu.Lock()
					defer e.decodeMu.Unlock()
					ratios[i] = observed.codec.stretchRatio(stretch)
				})
			})
		}
		if err := round.Wait(); err != nil {
			return err
		}
		observed.ratios = append(observed.ratios, ratios...)
	}
	return nil
}

// stretchOffset returns the offset of the stretch with the given index. The first stretch is in the middle of the
// blob. Steps of the golden ratio spread the stretches evenly over the blob, however many of them are read.
func stretchOffset(index int, maxOffset int64) int64 {
	_, fraction := math.Modf(0.5 + float64(index)*math.Phi)
	return int64(fraction * float64(maxOffset))
}
