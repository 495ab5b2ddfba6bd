package estimate

import (
	"bytes"
	"context"
	"encoding/binary"
	"math"
	"strings"
	"sync"

	"github.com/klauspost/compress/zstd"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/errgroup"
)

const (
	// All that is read of a layer stays within this share of it.
	readShare = 0.009
	// The head gets a sixth of that, within these bounds.
	minHeadSize = 2 << 10
	maxHeadSize = 160 << 10
	// Stretches are read in rounds, until their mean is known well enough.
	stretchesPerRound = 8
	maxStretches      = 64
	wantedError       = 0.04
	// maxStretchWork bounds the bytes that are unpacked for one stretch, however it was crafted.
	maxStretchWork = 64 << 20
)

// codec is a way to compress a layer.
type codec struct {
	decompress decompressor
	// ratio measures a stretch of the given length from within the stream.
	ratio   func([]byte) float64
	stretch int64
	// typical is how far programs, libraries and text expand.
	typical float64
}

var (
	plainCodec = &codec{decompress: uncompressed, ratio: tarFileDensity, stretch: 32 << 10, typical: 1}
	gzipCodec  = &codec{decompress: gunzip, ratio: deflateRatio, stretch: 64 << 10, typical: 3.4}
	zstdCodec  = &codec{decompress: unzstd, ratio: zstdRatio, stretch: 128 << 10, typical: 4}
)

// codecOf returns nil for a layer that cannot be looked into, such as an encrypted one.
func codecOf(mediaType string) *codec {
	switch {
	case strings.HasSuffix(mediaType, "gzip"):
		return gzipCodec
	case strings.HasSuffix(mediaType, "zstd"):
		return zstdCodec
	case strings.HasSuffix(mediaType, "tar"):
		return plainCodec
	}
	return nil
}

func codecOfContent(head []byte) *codec {
	switch {
	case bytes.HasPrefix(head, []byte{0x1f, 0x8b}):
		return gzipCodec
	case new(zstd.Header).Decode(head) == nil:
		return zstdCodec
	}
	return plainCodec
}

// rangeReader reads a part of a blob, and lends it to use.
type rangeReader func(ctx context.Context, offset, length int64, use func([]byte)) error

// decoding has one part unpacked at a time, which bounds the memory of many estimates.
var decoding sync.Mutex

// probe reads a layer's two ends and some stretches between. On an error it
// returns what it has so far.
func probe(ctx context.Context, read rangeReader, blob descriptor) (seen observation, err error) {
	seen = observation{codec: codecOf(blob.MediaType), compressed: blob.Size, declared: blob.Annotations.declaredSize()}
	if seen.codec == nil {
		return seen, nil
	}
	budget := int64(readShare * float64(blob.Size))
	if length := min(budget/6, maxHeadSize); length >= minHeadSize {
		budget -= length
		err = read(ctx, 0, length, func(head []byte) {
			// containerd goes by the content, for every type but this.
			if blob.MediaType != ocispec.MediaTypeImageLayer {
				seen.codec = codecOfContent(head)
			}
			seen.examineHead(head)
		})
	}
	if seen.codec == plainCodec {
		seen.declared = blob.Size
	}
	if err != nil {
		return seen, err
	}
	if seen.declared > 0 && seen.codec != plainCodec {
		return seen, nil
	}
	if seen.codec == gzipCodec && blob.Size >= 4 {
		budget -= 4
		err := read(ctx, blob.Size-4, 4, func(field []byte) { seen.trailer = new(binary.LittleEndian.Uint32(field)) })
		if err != nil {
			return seen, err
		}
	}
	err = seen.readStretches(ctx, read, budget)
	return seen, err
}

func (o *observation) examineHead(head []byte) {
	decoding.Lock()
	defer decoding.Unlock()
	var frame zstd.Header
	if o.codec == zstdCodec && frame.Decode(head) == nil && frame.HasFCS {
		o.firstFrame = int64(min(frame.FrameContentSize, maxLayerSize))
	}
	if o.codec == zstdCodec {
		shrinkWindow(head)
	}
	// A head that does not unpack tells nothing, and containerd will say what is wrong with it.
	o.headSample, _ = sampleHead(head, o.codec.decompress)
}

func (o *observation) readStretches(ctx context.Context, read rangeReader, budget int64) error {
	length := o.codec.stretch
	if budget < stretchesPerRound*length {
		length /= 2
	}
	for count := int(min(budget/length, maxStretches)); len(o.ratios) < count && !o.hasEnoughStretches(); {
		ratios := make([]float64, min(stretchesPerRound, count-len(o.ratios)))
		var round errgroup.Group
		for i := range ratios {
			// Steps of the golden ratio cover the layer evenly, wherever they stop.
			_, place := math.Modf(0.5 + float64(len(o.ratios)+i)*math.Phi)
			round.Go(func() error {
				return read(ctx, int64(place*float64(o.compressed-length)), length, func(stretch []byte) {
					decoding.Lock()
					defer decoding.Unlock()
					ratios[i] = o.codec.ratio(stretch)
				})
			})
		}
		if err := round.Wait(); err != nil {
			return err
		}
		o.ratios = append(o.ratios, ratios...)
	}
	return nil
}
