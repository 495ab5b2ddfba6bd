package registry

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"crypto/rand"
	"errors"
	"io"
	"strconv"
	"strings"
	"syscall"

	"github.com/klauspost/compress/zstd"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

// File is an entry of a layer: a directory if its name ends in a slash, a
// symlink if it has a Link, and otherwise an executable file.
type File struct {
	Name   string
	Link   string
	Data   []byte
	SetUID bool
}

// RandomFile returns a file of random data. Like a model's weights, it is almost incompressible.
func RandomFile(name string, size int64) File {
	data := make([]byte, size)
	_, _ = rand.Read(data)
	return File{Name: name, Data: data}
}

// Layer is an image layer that is ready to be pushed.
type Layer struct {
	ocispec.Descriptor

	DiffID digest.Digest
	data   []byte
}

// Tar returns a tar archive of the files.
func Tar(files ...File) ([]byte, error) {
	var buffer bytes.Buffer
	archive := tar.NewWriter(&buffer)
	for _, file := range files {
		header := &tar.Header{Name: file.Name, Linkname: file.Link, Size: int64(len(file.Data)), Mode: 0o755}
		if file.SetUID {
			header.Mode |= syscall.S_ISUID
		}
		if file.Link != "" {
			header.Typeflag = tar.TypeSymlink
		}
		if err := archive.WriteHeader(header); err != nil {
			return nil, err
		}
		if _, err := archive.Write(file.Data); err != nil {
			return nil, err
		}
	}
	err := archive.Close()
	return buffer.Bytes(), err
}

// NewLayer returns a layer of the files. The media type selects the compression: none, gzip or zstd.
func NewLayer(mediaType string, files ...File) (Layer, error) {
	archive, err := Tar(files...)
	if err != nil {
		return Layer{}, err
	}
	return Pack(mediaType, gzip.BestSpeed, bytes.NewReader(archive))
}

// Pack returns a layer made from the parts of a tar stream. Each part becomes a separate gzip member or zstd frame.
func Pack(mediaType string, gzipLevel int, parts ...io.Reader) (Layer, error) {
	var packed bytes.Buffer
	diffID := digest.Canonical.Digester()
	for _, part := range parts {
		compressor, err := newCompressor(&packed, mediaType, gzipLevel)
		if err != nil {
			return Layer{}, err
		}
		_, copyErr := io.Copy(compressor, io.TeeReader(part, diffID.Hash()))
		closeErr := compressor.Close()
		if err := errors.Join(copyErr, closeErr); err != nil {
			return Layer{}, err
		}
	}
	return Layer{Descriptor: describe(mediaType, packed.Bytes()), DiffID: diffID.Digest(), data: packed.Bytes()}, nil
}

func newCompressor(w io.Writer, mediaType string, gzipLevel int) (io.WriteCloser, error) {
	switch {
	case strings.HasSuffix(mediaType, "gzip"):
		return gzip.NewWriterLevel(w, gzipLevel)
	case strings.HasSuffix(mediaType, "zstd"):
		return zstd.NewWriter(w)
	default:
		return nopCloser{w}, nil
	}
}

type nopCloser struct{ io.Writer }

func (nopCloser) Close() error { return nil }

// Data returns the layer's blob, as the registry serves it.
func (l Layer) Data() []byte { return l.data }

// WithDeclaredSize returns a copy of the layer with an annotation that declares its unpacked size. The size may be false.
func (l Layer) WithDeclaredSize(size int64) Layer {
	l.Annotations = map[string]string{"ci.umo.uncompressed_blob_size": strconv.FormatInt(size, 10)}
	return l
}
