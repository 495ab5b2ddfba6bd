package checkpoint

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/integration/bench"
	"github.com/gpuguard/gpuguard/integration/cloud"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/config"
)

const (
	// idleTime is the length of one benchmark iteration. CPU time is measured over all iterations together.
	idleTime = 6 * time.Second
	// settleTime lets the processes finish their earlier work before the measurement starts.
	settleTime = 7 * time.Second

	// The targets for an idle agent.
	targetCPUPercent = 0.5
	targetMegabytes  = 60

	stockPods = 8
)

// cpuTime returns the total time that the threads of the processes have run on a CPU.
func cpuTime(b *testing.B, pids ...int) time.Duration {
	b.Helper()
	var total time.Duration
	for _, pid := range pids {
		statFiles, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/schedstat", pid))
		require.NotEmpty(b, statFiles)
		for _, statFile := range statFiles {
			var threadTime time.Duration
			text, _ := os.ReadFile(statFile)
			_, _ = fmt.Sscan(string(text), &threadTime)
			total += threadTime
		}
	}
	return total
}

// measureIdleCPU runs the benchmark's loop. For each group of PIDs, it returns the percentage of one core
// that a process in the group used on average.
func measureIdleCPU(b *testing.B, groups ...[]int) []float64 {
	b.Helper()
	time.Sleep(settleTime)

	start := time.Now()
	before := make([]time.Duration, len(groups))
	for i, pids := range groups {
		before[i] = cpuTime(b, pids...)
	}
	for b.Loop() {
		time.Sleep(idleTime)
	}
	b.ReportMetric(0, "ns/op")

	percents := make([]float64, len(groups))
	for i, pids := range groups {
		used := cpuTime(b, pids...) - before[i]
		percents[i] = 100 * float64(used) / float64(time.Since(start)) / float64(len(pids))
	}
	return percents
}

// benchmarkIdle measures what the agent and the shims use while they wait for a notice.
func benchmarkIdle(b *testing.B, n *node.Node) {
	b.Helper()
	clouds := map[config.Cloud]func(testing.TB) *cloud.Server{
		config.CloudGCP:   cloud.GCP,
		config.CloudAWS:   cloud.AWS,
		config.CloudAzure: cloud.Azure,
	}
	for name, newServer := range clouds {
		b.Run("agent-"+string(name), func(b *testing.B) {
			n.StartLogind(b, time.Minute)
			n.WatchCloud(b, name, newServer(b))
			// A restarted agent sends the recent Events again. Wait until it has finished.
			time.Sleep(2 * settleTime)

			percent := measureIdleCPU(b, []int{n.Agent.PID()})[0]
			megabytes := bench.Memory(b, n.Agent.PID(), "VmRSS")
			b.ReportMetric(percent, "%core")
			b.ReportMetric(percent/targetCPUPercent, "cpu/target")
			b.ReportMetric(megabytes, "MB")
			b.ReportMetric(megabytes/targetMegabytes, "memory/target")
		})
	}

	b.Run("shims", func(b *testing.B) {
		for i := range stockPods {
			pod := node.Pod(fmt.Sprint("stock-", i), node.Stock, node.Container("main"))
			require.NoError(b, n.Start(b.Context(), pod))
		}
		stockShim, err := exec.LookPath("containerd-shim-runc-v2")
		require.NoError(b, err)
		// Kubelet and containerd request statistics regularly, which would wake every shim.
		n.Kubelet.FreezeForTest(b)
		n.Containerd.FreezeForTest(b)

		percents := measureIdleCPU(b, node.Processes(node.ShimPath()), node.Processes(stockShim))
		guardedPercent, stockPercent := percents[0], percents[1]
		b.ReportMetric(guardedPercent, "%core")
		b.ReportMetric(guardedPercent/stockPercent, "ratio-to-stock")
	})
}
