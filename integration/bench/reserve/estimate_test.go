package reserve

import (
	"context"
	"testing"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/integration/gatetest"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/integration/registry"
	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/storage/api"
)

// BenchmarkEstimate compares the gate's estimate for an image with the peak disk usage, measured with statfs,
// of pulling that image directly through containerd.
func BenchmarkEstimate(b *testing.B) {
	for _, content := range []string{"debian", "python", "libraries", "bfloat16", "float32"} {
		for _, codec := range []string{"gzip", "zstd"} {
			b.Run(content+"/"+codec, func(b *testing.B) { benchmarkEstimate(b, content, codec) })
		}
	}
}

func benchmarkEstimate(b *testing.B, content, codec string) {
	b.Helper()
	n, gate := connectToGate(b)
	layer := packContent(b, ocispec.MediaTypeImageLayer+"+"+codec, content)
	require.NoError(b, n.PushImage("sample", layer))

	for b.Loop() {
		resetImages(b, n, gate)
		request := api.EstimateRequest{Image: node.Image("sample")}
		estimate, err := api.EstimateMethod.Call(b.Context(), paths.GateSocket, request)
		require.NoError(b, err)
		bytesRead := n.Registry.Served(layer)

		watchCtx, stopWatching := context.WithCancel(b.Context())
		lowestFree := gatetest.WatchDisk(watchCtx, n)
		freeBefore := lowestFree()
		require.NoError(b, pull(b, n.Images, "sample"))
		peakUsage := freeBefore - lowestFree()
		stopWatching()

		b.ReportMetric(0, "ns/op")
		b.ReportMetric(float64(layer.Size)/1e6, "blob-MB")
		b.ReportMetric(float64(peakUsage)/1e6, "peak-MB")
		b.ReportMetric(100*(float64(estimate.Need.Bytes)/float64(peakUsage)-1), "%-error")
		b.ReportMetric(100*float64(bytesRead)/float64(layer.Size), "%-read")
	}
}

// packContent builds a layer of model weights if content names a number format, and otherwise a layer of
// the corpus that content names.
func packContent(b *testing.B, mediaType, content string) registry.Layer {
	b.Helper()
	const weightsSize = 300e6
	switch content {
	case "bfloat16":
		return packWeights(b, mediaType, bfloat16Size, weightsSize)
	case "float32":
		return packWeights(b, mediaType, float32Size, weightsSize)
	default:
		return packCorpus(b, mediaType, content)
	}
}
