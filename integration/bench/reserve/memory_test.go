package reserve

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"testing"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/gpuguard/gpuguard/integration/bench"
	"github.com/gpuguard/gpuguard/integration/gatetest"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/integration/registry"
	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/storage/api"
)

// BenchmarkMemory has kubelet pull 20 images at once, each with two large layers and eight small ones.
func BenchmarkMemory(b *testing.B) {
	const pulls = 20
	n, service := start(b)
	require.NoError(b, n.StartKubelet(b.Context(), node.Guarded, "serializeImagePulls: false", "registryPullQPS: 0"))
	b.Cleanup(func() { require.NoError(b, n.StartKubelet(context.WithoutCancel(b.Context()), node.Guarded)) })
	// Each image is in a repository of its own, so the gate samples these anew for each.
	shared := []registry.Layer{packDir(b, ocispec.MediaTypeImageLayerZstd, "python"), packDir(b, ocispec.MediaTypeImageLayerGzip, "debian")}
	for i := range pulls {
		layers := shared[:2:2]
		for j := range 8 {
			layer, err := registry.NewLayer(ocispec.MediaTypeImageLayerGzip, registry.RandomFile(fmt.Sprint("part", j), 2e6))
			require.NoError(b, err)
			layers = append(layers, layer)
		}
		require.NoError(b, n.PushImage(fmt.Sprint("app", i), layers...))
	}
	for b.Loop() {
		forget(b, n, service)
		idle := bench.Memory(b, n.Gate.PID(), "VmRSS")
		// No layer arrives before all the pulls are in flight.
		all := make(chan struct{})
		n.Registry.Intercept(func(next http.Handler) http.Handler {
			return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				if strings.HasSuffix(r.URL.Path, shared[0].Digest.String()) && strings.HasPrefix(r.UserAgent(), "containerd/") {
					<-all
				}
				next.ServeHTTP(w, r)
			})
		})
		pods := make([]*corev1.Pod, pulls)
		for i := range pods {
			pods[i] = gatetest.Pod(fmt.Sprint("app", i), fmt.Sprint("app", i), 1e6)
			require.NoError(b, n.Create(b.Context(), pods[i]))
		}
		err := node.Eventually(b.Context(), node.Timeout(), "all the pulls to be in flight", func() error {
			status, err := api.StatusMethod.Call(b.Context(), paths.GateSocket, struct{}{})
			if err == nil && len(status.Pulls) < pulls {
				err = fmt.Errorf("%d are", len(status.Pulls))
			}
			return err
		})
		close(all)
		require.NoError(b, err)
		for _, pod := range pods {
			require.NoError(b, n.WaitPod(b.Context(), pod, "run", func() bool { return pod.Status.Phase == corev1.PodRunning }))
		}
		peak := bench.Memory(b, n.Gate.PID(), "VmHWM")
		b.ReportMetric(0, "ns/op")
		b.ReportMetric(idle, "idle-MB")
		b.ReportMetric(peak, "peak-MB")
		b.ReportMetric(bench.Memory(b, n.Gate.PID(), "RssFile"), "of-it-files-MB")
		b.ReportMetric(peak/bench.Memory(b, n.Containerd.PID(), "VmHWM"), "ratio-to-containerd")
		require.NoError(b, n.Delete(b.Context(), pods...))
	}
}
