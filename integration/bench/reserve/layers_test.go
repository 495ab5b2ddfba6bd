package reserve

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"encoding/binary"
	"math"
	"math/rand/v2"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/integration/registry"
)

// packDir makes a layer of real files, with the compressors and the level that BuildKit uses.
func packDir(b *testing.B, mediaType, corpus string) registry.Layer {
	b.Helper()
	command := exec.CommandContext(b.Context(), "tar", "--create", "--sort=name", "--exclude=./dev/*", "--directory", node.Corpus(b, corpus), "--transform", `s|^\.|opt/`+corpus+"|S", ".")
	archive, err := command.StdoutPipe()
	require.NoError(b, err)
	require.NoError(b, command.Start())
	layer, err := registry.Pack(mediaType, gzip.DefaultCompression, archive)
	require.NoError(b, err)
	require.NoError(b, command.Wait())
	return layer
}

const (
	bfloat16Size = 2
	float32Size  = 4
)

// packWeights makes a layer of numbers that are spread as a trained model's are.
func packWeights(b *testing.B, mediaType string, width, size int) registry.Layer {
	b.Helper()
	var archive bytes.Buffer
	writer, random := tar.NewWriter(&archive), rand.New(rand.NewPCG(1, 2))
	weights := make([]byte, 0, size)
	for len(weights) < size {
		number := binary.LittleEndian.AppendUint32(make([]byte, 0, float32Size), math.Float32bits(float32(random.NormFloat64()*0.02)))
		weights = append(weights, number[float32Size-width:]...)
	}
	require.NoError(b, writer.WriteHeader(&tar.Header{Name: "model.safetensors", Size: int64(size), Mode: 0o644}))
	_, err := writer.Write(weights)
	require.NoError(b, err)
	require.NoError(b, writer.Close())
	layer, err := registry.Pack(mediaType, gzip.DefaultCompression, &archive)
	require.NoError(b, err)
	return layer
}
