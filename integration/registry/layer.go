package registry

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"crypto/rand"
	"errors"
	"io"

	"github.com/klauspost/compress/zstd"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

// File is an entry of a layer: a directory if its name ends in a slash, a
// symlink if it has a Link, and otherwise an executable file.
type File struct {
	Name, Link string
	Data       []byte
}

// RandomFile is data that does not compress, as a model's weights hardly do.
func RandomFile(name string, size int64) File {
	data := make([]byte, size)
	_, _ = rand.Read(data)
	return File{Name: name, Data: data}
}

// Layer is a layer that is ready to be pushed.
type Layer struct {
	ocispec.Descriptor

	DiffID digest.Digest
	data   []byte
}

// Tar returns an archive of the files.
func Tar(files ...File) ([]byte, error) {
	var buffer bytes.Buffer
	archive := tar.NewWriter(&buffer)
	for _, file := range files {
		header := &tar.Header{Name: file.Name, Linkname: file.Link, Size: int64(len(file.Data)), Mode: 0o755}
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

// NewLayer packs files in one of the OCI layer types: plain, gzip or zstd.
func NewLayer(mediaType string, files ...File) (Layer, error) {
	archive, err := Tar(files...)
	if err != nil {
		return Layer{}, err
	}
	var (
		packed     bytes.Buffer
		compressor io.WriteCloser
	)
	switch mediaType {
	case ocispec.MediaTypeImageLayerGzip:
		compressor, err = gzip.NewWriterLevel(&packed, gzip.BestSpeed)
	case ocispec.MediaTypeImageLayerZstd:
		compressor, err = zstd.NewWriter(&packed)
	default:
		desc := describe(mediaType, archive)
		return Layer{Descriptor: desc, DiffID: desc.Digest, data: archive}, nil
	}
	if err != nil {
		return Layer{}, err
	}
	_, err = compressor.Write(archive)
	err = errors.Join(err, compressor.Close())
	return Layer{Descriptor: describe(mediaType, packed.Bytes()), DiffID: digest.FromBytes(archive), data: packed.Bytes()}, err
}
