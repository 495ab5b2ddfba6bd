package reserve

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"encoding/binary"
	"fmt"
	"math"
	"math/rand/v2"
	"os/exec"
	"testing"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/integration/registry"
)

// packCorpus builds a layer of real files, with the same compressors and compression level as BuildKit.
func packCorpus(b *testing.B, mediaType, corpus string) registry.Layer {
	b.Helper()
	command := exec.CommandContext(b.Context(), "tar",
		"--create",
		"--sort=name",
		"--exclude=./dev/*",
		"--directory", node.Corpus(b, corpus),
		"--transform", `s|^\.|opt/`+corpus+"|S",
		".",
	)
	archive, err := command.StdoutPipe()
	require.NoError(b, err)
	require.NoError(b, command.Start())
	layer, err := registry.Pack(mediaType, gzip.DefaultCompression, archive)
	require.NoError(b, err)
	require.NoError(b, command.Wait())
	return layer
}

// The sizes of the number formats, in bytes.
const (
	bfloat16Size = 2
	float32Size  = 4
)

// packWeights builds a layer with one file of random numbers that are distributed like the weights of a
// trained model. Both sizes are in bytes.
func packWeights(b *testing.B, mediaType string, numberSize, fileSize int) registry.Layer {
	b.Helper()
	const standardDeviation = 0.02
	random := rand.New(rand.NewPCG(1, 2))
	weights := make([]byte, 0, fileSize)
	for len(weights) < fileSize {
		weight := float32(random.NormFloat64() * standardDeviation)
		encoded := binary.LittleEndian.AppendUint32(make([]byte, 0, float32Size), math.Float32bits(weight))
		// A bfloat16 is the two most significant bytes of a float32.
		weights = append(weights, encoded[float32Size-numberSize:]...)
	}

	var archive bytes.Buffer
	writer := tar.NewWriter(&archive)
	require.NoError(b, writer.WriteHeader(&tar.Header{Name: "model.safetensors", Size: int64(fileSize), Mode: 0o644}))
	_, err := writer.Write(weights)
	require.NoError(b, err)
	require.NoError(b, writer.Close())

	layer, err := registry.Pack(mediaType, gzip.DefaultCompression, &archive)
	require.NoError(b, err)
	return layer
}

// randomLayers builds gzip layers that each hold 2 MB of random data.
func randomLayers(b *testing.B, count int) []registry.Layer {
	b.Helper()
	var layers []registry.Layer
	for i := range count {
		file := registry.RandomFile(fmt.Sprint("part", i), 2e6)
		layer, err := registry.NewLayer(ocispec.MediaTypeImageLayerGzip, file)
		require.NoError(b, err)
		layers = append(layers, layer)
	}
	return layers
}
