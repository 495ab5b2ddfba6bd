package shim

import (
	"os/exec"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/integration/bench"
	"github.com/gpuguard/gpuguard/integration/node"
)

// shimPairs is the number of stock shims, and also of gpuguard shims, whose memory is measured.
const shimPairs = 10

// BenchmarkMemory compares the memory of ten pairs of shims. Each shim has a sandbox and a running container.
// The resident pages of the shim's binary are shared by all pods, while anonymous memory is private to each shim.
func BenchmarkMemory(b *testing.B) {
	// containerd's shim library makes every shim return its unused memory to the kernel every 30 s.
	const settleTime = 35 * time.Second
	n := suite.Node(b)
	bench.WriteDriverSpec(b)
	for _, w := range workloads {
		b.Run(w.name, func(b *testing.B) {
			for b.Loop() {
				var pods []*node.Sandbox
				for range shimPairs {
					for _, runtime := range []node.Runtime{node.Stock, node.Guarded} {
						pod := w.newPod(n)
						pods = append(pods, pod)
						w.writeDeviceCheckpoint(b, n, 0, pods...)
						require.NoError(b, pod.TryRun(b.Context(), runtime))
						pod.Start(b, w.container(runtime))
					}
				}

				compareMemory(b, "new-resident", "Rss")
				time.Sleep(settleTime)
				compareMemory(b, "resident", "Rss")
				compareMemory(b, "own", "Anonymous")
				compareMemory(b, "proportional", "Pss")

				for _, pod := range pods {
					removePod(b, pod)
				}
			}
			b.ReportMetric(0, "ns/op")
		})
	}
}

// compareMemory reports the median of a field of smaps_rollup for the stock shims, and the ratio of
// gpuguard's shims to the stock shims.
func compareMemory(b *testing.B, metric, field string) {
	b.Helper()
	stockShim, err := exec.LookPath("containerd-shim-runc-v2")
	require.NoError(b, err)
	stockPIDs := node.Processes(stockShim)
	guardedPIDs := node.Processes(node.ShimPath())
	require.Len(b, stockPIDs, shimPairs)
	require.Len(b, guardedPIDs, shimPairs)

	var baselines, ratios []float64
	for i := range stockPIDs {
		stockMB := bench.MappedMemory(b, stockPIDs[i], field)
		guardedMB := bench.MappedMemory(b, guardedPIDs[i], field)
		baselines = append(baselines, stockMB)
		ratios = append(ratios, guardedMB/stockMB)
	}
	b.ReportMetric(bench.Quantile(baselines, 0.5), metric+"-stock-MB")
	bench.ReportRatio(b, metric+"-ratio", ratios)
}
