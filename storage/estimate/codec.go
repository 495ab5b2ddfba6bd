package estimate

import (
	"bytes"
	"compress/gzip"
	"io"
	"strings"

	"github.com/klauspost/compress/zstd"
)

const (
	// gzipMagic is the start of a gzip stream.
	gzipMagic = "\x1f\x8b"
	// tarMagic is in every tar header: the last byte of the link name field, which is usually
	// padding, and the magic field.
	tarMagic = "\x00ustar"
)

// codec is a compression format of layers.
type codec struct {
	decompress decompressor
	// stretchRatio returns the ratio of a stretch, which can start at any position in the stream.
	stretchRatio func(stretch []byte) float64
	// stretchLength is the usual length of a stretch. Small layers use half of this length.
	stretchLength int64
	// typicalRatio is the usual ratio of programs, libraries and text.
	typicalRatio float64
}

var (
	plainCodec = &codec{decompress: uncompressed, stretchRatio: tarFileDensity, stretchLength: 32 << 10, typicalRatio: 1}
	gzipCodec  = &codec{decompress: gunzip, stretchRatio: deflateRatio, stretchLength: 64 << 10, typicalRatio: 3.4}
	zstdCodec  = &codec{decompress: unzstd, stretchRatio: zstdRatio, stretchLength: 128 << 10, typicalRatio: 4}
)

// codecOf returns the codec for a media type. It returns nil for a layer that cannot be sampled,
// such as an encrypted layer.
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

// codecOfContent detects the codec from the first bytes of a blob.
func codecOfContent(head []byte) *codec {
	if bytes.HasPrefix(head, []byte(gzipMagic)) {
		return gzipCodec
	}
	var frame zstd.Header
	if err := frame.Decode(head); err == nil {
		return zstdCodec
	}
	return plainCodec
}

type decompressor func(io.Reader) (io.ReadCloser, error)

func uncompressed(r io.Reader) (io.ReadCloser, error) {
	return io.NopCloser(r), nil
}

func gunzip(r io.Reader) (io.ReadCloser, error) {
	return gzip.NewReader(r)
}

func unzstd(r io.Reader) (io.ReadCloser, error) {
	decoder, err := zstd.NewReader(r,
		zstd.WithDecoderConcurrency(1),
		zstd.WithDecoderLowmem(true),
		zstd.WithDecoderMaxWindow(maxSampleOutput),
	)
	if err != nil {
		return nil, err
	}
	return decoder.IOReadCloser(), nil
}

// tarFileDensity returns the file density of a stretch of an uncompressed tar. It is used in place of the
// ratio, because only the number of files varies between the stretches of such a layer.
func tarFileDensity(stretch []byte) float64 {
	headers := bytes.Count(stretch, []byte(tarMagic))
	return fileDensity(int64(headers), int64(len(stretch)))
}

// fileDensity expresses a number of tar entries as a ratio: the growth of the data if each entry
// took one extra disk block.
func fileDensity(entries, tarBytes int64) float64 {
	return 1 + float64(entries*blockSize)/float64(tarBytes)
}
