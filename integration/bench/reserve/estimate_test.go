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

// BenchmarkEstimate sets each estimate beside the most that statfs shows a direct pull to take.
func BenchmarkEstimate(b *testing.B) {
	for _, content := range []string{"debian", "python", "libraries", "bfloat16", "float32"} {
		for _, codec := range []string{"gzip", "zstd"} {
			b.Run(content+"/"+codec, func(b *testing.B) {
				n, service := start(b)
				var layer registry.Layer
				mediaType := ocispec.MediaTypeImageLayer + "+" + codec
				if width, weights := map[string]int{"bfloat16": bfloat16Size, "float32": float32Size}[content]; weights {
					layer = packWeights(b, mediaType, width, 300e6)
				} else {
					layer = packDir(b, mediaType, content)
				}
				require.NoError(b, n.PushImage("sample", layer))
				for b.Loop() {
					forget(b, n, service)
					quote, err := api.EstimateMethod.Call(b.Context(), paths.GateSocket, api.EstimateRequest{Image: node.Image("sample")})
					require.NoError(b, err)
					read := n.Registry.Served(layer)

					watching, stop := context.WithCancel(b.Context())
					lowest := gatetest.WatchDisk(watching, n)
					before := lowest()
					require.NoError(b, pull(b, n.Images, "sample"))
					peak := before - lowest()
					stop()
					b.ReportMetric(0, "ns/op")
					b.ReportMetric(float64(layer.Size)/1e6, "blob-MB")
					b.ReportMetric(float64(peak)/1e6, "peak-MB")
					b.ReportMetric(100*(float64(quote.Need.Bytes)/float64(peak)-1), "%-error")
					b.ReportMetric(100*float64(read)/float64(layer.Size), "%-read")
				}
			})
		}
	}
}
