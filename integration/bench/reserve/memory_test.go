package reserve

import (
	"context"
	"fmt"
	"net/http"
	"slices"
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

// BenchmarkMemory measures the gate's memory while kubelet pulls 20 images at the same time.
// Each image has two large layers and eight small layers.
func BenchmarkMemory(b *testing.B) {
	const (
		pulls       = 20
		smallLayers = 8
	)
	n, gate := connectToGate(b)
	require.NoError(b, n.StartKubelet(b.Context(), node.Guarded, "serializeImagePulls: false", "registryPullQPS: 0"))
	b.Cleanup(func() { require.NoError(b, n.StartKubelet(context.WithoutCancel(b.Context()), node.Guarded)) })

	// Each image is in its own repository, so the gate samples these shared layers again for every image.
	largeLayers := []registry.Layer{
		packCorpus(b, ocispec.MediaTypeImageLayerZstd, "python"),
		packCorpus(b, ocispec.MediaTypeImageLayerGzip, "debian"),
	}
	for i := range pulls {
		layers := slices.Concat(largeLayers, randomLayers(b, smallLayers))
		require.NoError(b, n.PushImage(fmt.Sprint("app", i), layers...))
	}

	for b.Loop() {
		resetImages(b, n, gate)
		idleMB := bench.Memory(b, n.Gate.PID(), "VmRSS")

		// Keep every pull from finishing until all the pulls are in progress.
		unblock := blockDownload(n, largeLayers[0])
		pods := make([]*corev1.Pod, pulls)
		for i := range pods {
			name := fmt.Sprint("app", i)
			pods[i] = gatetest.Pod(name, name, 1e6)
			require.NoError(b, n.Create(b.Context(), pods[i]))
		}
		err := waitForPulls(b.Context(), pulls)
		unblock()
		require.NoError(b, err)
		for _, pod := range pods {
			running := func() bool { return pod.Status.Phase == corev1.PodRunning }
			require.NoError(b, n.WaitPod(b.Context(), pod, "run", running))
		}

		peakMB := bench.Memory(b, n.Gate.PID(), "VmHWM")
		b.ReportMetric(0, "ns/op")
		b.ReportMetric(idleMB, "idle-MB")
		b.ReportMetric(peakMB, "peak-MB")
		b.ReportMetric(bench.Memory(b, n.Gate.PID(), "RssFile"), "of-it-files-MB")
		b.ReportMetric(peakMB/bench.Memory(b, n.Containerd.PID(), "VmHWM"), "ratio-to-containerd")
		require.NoError(b, n.Delete(b.Context(), pods...))
	}
}

// blockDownload makes containerd's requests for the layer wait until unblock is called.
// The gate can still read the layer.
func blockDownload(n *node.Node, layer registry.Layer) (unblock func()) {
	unblocked := make(chan struct{})
	n.Registry.Intercept(func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			forLayer := strings.HasSuffix(r.URL.Path, layer.Digest.String())
			fromContainerd := strings.HasPrefix(r.UserAgent(), "containerd/")
			if forLayer && fromContainerd {
				<-unblocked
			}
			next.ServeHTTP(w, r)
		})
	})
	return func() { close(unblocked) }
}

// waitForPulls waits until the gate reports at least count pulls in progress.
func waitForPulls(ctx context.Context, count int) error {
	return node.Eventually(ctx, node.Timeout(), "all the pulls to be in progress", func() error {
		status, err := api.StatusMethod.Call(ctx, paths.GateSocket, struct{}{})
		if err != nil {
			return err
		}
		if len(status.Pulls) < count {
			return fmt.Errorf("only %d pulls are in progress", len(status.Pulls))
		}
		return nil
	})
}
