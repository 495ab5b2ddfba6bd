package reserve

import (
	"slices"
	"testing"
	"time"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuguard/gpuguard/integration/bench"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/integration/registry"
)

func BenchmarkCalls(b *testing.B) {
	n, gate := start(b)
	for name, call := range map[string]func(cri.ImageServiceClient) (any, error){
		"ImageStatus": func(service cri.ImageServiceClient) (any, error) {
			return service.ImageStatus(b.Context(), &cri.ImageStatusRequest{Image: &cri.ImageSpec{Image: node.Image("base")}})
		},
		"ListImages": func(service cri.ImageServiceClient) (any, error) {
			return service.ListImages(b.Context(), &cri.ListImagesRequest{})
		},
		"ImageFsInfo": func(service cri.ImageServiceClient) (any, error) {
			return service.ImageFsInfo(b.Context(), &cri.ImageFsInfoRequest{})
		},
	} {
		b.Run(name, func(b *testing.B) {
			through := func(service cri.ImageServiceClient) func() time.Duration {
				return func() time.Duration {
					return bench.Timed(func() {
						_, err := call(service)
						require.NoError(b, err)
					})
				}
			}
			bench.Compare(b, through(n.Images), through(gate))
		})
	}
}

// pushLarge stores an image of a little over 1 GB: a Debian root, a Python environment and weights.
func pushLarge(b *testing.B, n *node.Node) []registry.Layer {
	b.Helper()
	layers := []registry.Layer{
		packDir(b, ocispec.MediaTypeImageLayerGzip, "debian"),
		packDir(b, ocispec.MediaTypeImageLayerGzip, "python"),
		packWeights(b, ocispec.MediaTypeImageLayerGzip, float32Size, 900e6),
	}
	require.NoError(b, n.PushImage("large", layers...))
	return layers
}

func BenchmarkLargePull(b *testing.B) {
	n, gate := start(b)
	pushLarge(b, n)
	// The disk makes a pull's time vary by more than the gate adds. The gate's own work does not vary.
	var pulling, working time.Duration
	through := func(service cri.ImageServiceClient) func() time.Duration {
		return func() time.Duration {
			forget(b, n, gate)
			before := processorTime(b, n.Gate)
			took := bench.Timed(func() { require.NoError(b, pull(b, service, "large")) })
			if service == gate {
				pulling, working = pulling+took, working+processorTime(b, n.Gate)-before
			}
			return took
		}
	}
	bench.Compare(b, through(n.Images), through(gate))
	b.ReportMetric(100*float64(working)/float64(pulling), "%-of-it-gate-cpu")
}

func processorTime(b *testing.B, daemon *node.Daemon) time.Duration {
	b.Helper()
	// This is what clock_getcpuclockid(3) returns.
	clock := int32(^daemon.PID()<<3 | 2)
	var used unix.Timespec
	require.NoError(b, unix.ClockGettime(clock, &used))
	return time.Duration(used.Nano())
}

func BenchmarkRefusal(b *testing.B) {
	n, gate := start(b)
	layers := pushLarge(b, n)
	direct := bench.Timed(func() { require.NoError(b, pull(b, n.Images, "large")) })
	forget(b, n, gate)
	require.NoError(b, n.LeaveFree(0.25))
	var (
		times      []time.Duration
		size, read int64
	)
	for b.Loop() {
		forget(b, n, gate)
		before := n.Registry.Served(layers...)
		times = append(times, bench.Timed(func() { require.ErrorContains(b, pull(b, gate, "large"), "does not fit") }))
		read = max(read, n.Registry.Served(layers...)-before)
	}
	for _, layer := range layers {
		size += layer.Size
	}
	slices.Sort(times)
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(float64(size)/1e6, "image-MB")
	b.ReportMetric(times[len(times)/2].Seconds()*1000, "median-ms")
	b.ReportMetric(times[len(times)-1].Seconds()*1000, "slowest-ms")
	b.ReportMetric(100*float64(times[len(times)/2])/float64(direct), "%-of-pull-time")
	b.ReportMetric(100*float64(read)/float64(size), "%-read")
}
