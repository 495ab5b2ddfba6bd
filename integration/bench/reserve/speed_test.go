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

// BenchmarkCalls compares read-only calls to the image service, made directly and through the gate.
func BenchmarkCalls(b *testing.B) {
	n, gate := connectToGate(b)
	calls := map[string]func(cri.ImageServiceClient) (any, error){
		"ImageStatus": func(service cri.ImageServiceClient) (any, error) {
			request := &cri.ImageStatusRequest{Image: &cri.ImageSpec{Image: node.Image("base")}}
			return service.ImageStatus(b.Context(), request)
		},
		"ListImages": func(service cri.ImageServiceClient) (any, error) {
			return service.ListImages(b.Context(), &cri.ListImagesRequest{})
		},
		"ImageFsInfo": func(service cri.ImageServiceClient) (any, error) {
			return service.ImageFsInfo(b.Context(), &cri.ImageFsInfoRequest{})
		},
	}
	for name, call := range calls {
		b.Run(name, func(b *testing.B) {
			sampler := func(service cri.ImageServiceClient) func() time.Duration {
				return func() time.Duration {
					return bench.Timed(func() {
						_, err := call(service)
						require.NoError(b, err)
					})
				}
			}
			bench.Compare(b, sampler(n.Images), sampler(gate))
		})
	}
}

// pushLargeImage pushes the image "large", and returns its layers. It has a little over 1 GB: a Debian
// root filesystem, a Python environment and model weights.
func pushLargeImage(b *testing.B, n *node.Node) []registry.Layer {
	b.Helper()
	layers := []registry.Layer{
		packCorpus(b, ocispec.MediaTypeImageLayerGzip, "debian"),
		packCorpus(b, ocispec.MediaTypeImageLayerGzip, "python"),
		packWeights(b, ocispec.MediaTypeImageLayerGzip, float32Size, 900e6),
	}
	require.NoError(b, n.PushImage("large", layers...))
	return layers
}

// BenchmarkLargePull compares pulls of a large image, made directly and through the gate. The disk makes the
// time of a pull vary by more than the gate adds, so it also reports the gate's CPU time, which is steady.
func BenchmarkLargePull(b *testing.B) {
	n, gate := connectToGate(b)
	pushLargeImage(b, n)
	// Both totals cover only the pulls through the gate.
	var totalPullTime, totalGateCPU time.Duration
	sampler := func(service cri.ImageServiceClient) func() time.Duration {
		return func() time.Duration {
			resetImages(b, n, gate)
			cpuBefore := cpuTime(b, n.Gate)
			elapsed := bench.Timed(func() { require.NoError(b, pull(b, service, "large")) })
			if service == gate {
				totalPullTime += elapsed
				totalGateCPU += cpuTime(b, n.Gate) - cpuBefore
			}
			return elapsed
		}
	}
	bench.Compare(b, sampler(n.Images), sampler(gate))
	b.ReportMetric(100*float64(totalGateCPU)/float64(totalPullTime), "%-of-it-gate-cpu")
}

// cpuTime returns the CPU time that the daemon has used since it started.
func cpuTime(b *testing.B, daemon *node.Daemon) time.Duration {
	b.Helper()
	// This is the ID of the process's CPU clock, as clock_getcpuclockid(3) computes it.
	clockID := int32(^daemon.PID()<<3 | 2)
	var used unix.Timespec
	require.NoError(b, unix.ClockGettime(clockID, &used))
	return time.Duration(used.Nano())
}

// BenchmarkRefusal measures how long the gate takes to refuse an image that does not fit, and how much of
// the image it reads to decide.
func BenchmarkRefusal(b *testing.B) {
	n, gate := connectToGate(b)
	layers := pushLargeImage(b, n)
	directPullTime := bench.Timed(func() { require.NoError(b, pull(b, n.Images, "large")) })
	resetImages(b, n, gate)
	require.NoError(b, n.LeaveFree(0.25))

	var times []time.Duration
	var maxBytesRead int64
	for b.Loop() {
		resetImages(b, n, gate)
		servedBefore := n.Registry.Served(layers...)
		elapsed := bench.Timed(func() { require.ErrorContains(b, pull(b, gate, "large"), "does not fit") })
		times = append(times, elapsed)
		maxBytesRead = max(maxBytesRead, n.Registry.Served(layers...)-servedBefore)
	}

	var imageSize int64
	for _, layer := range layers {
		imageSize += layer.Size
	}
	slices.Sort(times)
	median := times[len(times)/2]
	slowest := times[len(times)-1]
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(float64(imageSize)/1e6, "image-MB")
	b.ReportMetric(median.Seconds()*1000, "median-ms")
	b.ReportMetric(slowest.Seconds()*1000, "slowest-ms")
	b.ReportMetric(100*float64(median)/float64(directPullTime), "%-of-pull-time")
	b.ReportMetric(100*float64(maxBytesRead)/float64(imageSize), "%-read")
}
