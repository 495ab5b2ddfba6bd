package checkpoint

import (
	"fmt"
	"math/rand/v2"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/gpuguard/gpuguard/integration/bench"
	"github.com/gpuguard/gpuguard/integration/cloud"
	"github.com/gpuguard/gpuguard/integration/incident"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/config"
)

const (
	// targetLatency is the target for the 99th percentile, not counting the poll interval of the source.
	targetLatency = 50 * time.Millisecond
	// settleTimePerPod lets the node finish sending one round's Events before the next round starts.
	settleTimePerPod = 60 * time.Millisecond

	// The intervals at which the agent polls these clouds. The other sources are not polled.
	awsPollInterval   = 500 * time.Millisecond
	azurePollInterval = time.Second
)

// addTrainers starts pods until the node has total trainers, and returns all the trainers. Each pod has one
// trainer, which saves immediately when it is signalled and then keeps running.
func addTrainers(b *testing.B, n *node.Node, trainers []incident.Trainer, total int) []incident.Trainer {
	b.Helper()
	existing := len(trainers)
	var pods []*corev1.Pod
	for i := existing; i < total; i++ {
		trainer := incident.Trainer(fmt.Sprint("job-", i))
		container := node.Container("trainer", trainer.Command(0, "-stay", "-immortal")...)
		pod := incident.TrainerPod(string(trainer), node.Guarded, container)
		pod.Spec.HostNetwork = true
		pod.Spec.TerminationGracePeriodSeconds = new(int64(3))
		trainers = append(trainers, trainer)
		pods = append(pods, pod)
	}

	require.NoError(b, incident.MakeTraceDir())
	require.NoError(b, n.Start(b.Context(), pods...))
	for _, trainer := range trainers[existing:] {
		require.NoError(b, trainer.Wait(b.Context(), "ready"))
	}
	return trainers
}

// measureRound calls raise once. For each trainer, it returns the time from that call until the trainer's
// signal handler ran.
func measureRound(b *testing.B, trainers []incident.Trainer, raise func()) []time.Duration {
	b.Helper()
	for _, trainer := range trainers {
		require.NoError(b, os.Truncate(trainer.Path(), 0))
	}
	// The random part keeps the rounds from being in step with the agent's polling.
	time.Sleep(time.Duration(len(trainers))*settleTimePerPod + rand.N(time.Second))

	raisedAt := time.Now()
	raise()
	// Do not read the traces yet: that would take CPU time from the delivery of the signals.
	time.Sleep(2 * time.Second)

	var latencies []time.Duration
	for _, trainer := range trainers {
		require.NoError(b, trainer.Wait(b.Context(), "signal"))
		latencies = append(latencies, trainer.TraceLines("signal")[0].Time.Sub(raisedAt))
	}
	return latencies
}

// noticeSource is a way to get a signal to every trainer.
type noticeSource struct {
	// pollInterval is zero for a source that the agent does not poll.
	pollInterval time.Duration
	// raise creates the notice, and withdraw cancels it before the next round.
	raise    func()
	withdraw func()
}

// measureSource runs one round in each benchmark iteration, and reports the latencies of all rounds together.
func measureSource(b *testing.B, trainers []incident.Trainer, source noticeSource) {
	b.Helper()
	var latencies []time.Duration
	for b.Loop() {
		latencies = append(latencies, measureRound(b, trainers, source.raise)...)
		source.withdraw()
		require.NoError(b, node.WaitNoNotices(b.Context()))
	}

	p99 := bench.Quantile(latencies, 0.99)
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(bench.Milliseconds(bench.Quantile(latencies, 0.5)), "p50-ms")
	b.ReportMetric(bench.Milliseconds(p99), "p99-ms")
	b.ReportMetric(float64(p99)/float64(source.pollInterval+targetLatency), "p99/target")
}

func runCommand(b *testing.B, args ...string) {
	b.Helper()
	_, err := node.Run(b.Context(), args...)
	require.NoError(b, err)
}

// BenchmarkNotices measures the time from a notice at each source to the signal handler in every pod.
// The sub-benchmark "floor" gives a lower bound: in it, this program signals the same processes in a loop.
func BenchmarkNotices(b *testing.B) {
	n := suite.Node(b)
	var trainers []incident.Trainer
	for _, podCount := range []int{10, 100} {
		trainers = addTrainers(b, n, trainers, podCount)
		b.Run(fmt.Sprint(podCount, "-pods"), func(b *testing.B) { benchmarkSources(b, n, trainers) })
	}
	b.Run("idle", func(b *testing.B) { benchmarkIdle(b, n) })
}

func benchmarkSources(b *testing.B, n *node.Node, trainers []incident.Trainer) {
	b.Helper()
	b.Run("floor", func(b *testing.B) {
		pids := node.Processes("-immortal")
		require.Len(b, pids, len(trainers))
		measureSource(b, trainers, noticeSource{
			raise: func() {
				for _, pid := range pids {
					require.NoError(b, syscall.Kill(pid, syscall.SIGUSR1))
				}
			},
			withdraw: func() {},
		})
	})
	b.Run("notify", func(b *testing.B) {
		measureSource(b, trainers, noticeSource{
			raise:    func() { runCommand(b, "gpuguard", "notify", "--reason=reclaim", "--in=60s") },
			withdraw: func() { runCommand(b, "gpuguard", "notify", "--cancel") },
		})
	})
	b.Run("gcp", func(b *testing.B) {
		gcp := cloud.GCP(b)
		n.WatchCloud(b, config.CloudGCP, gcp)
		measureSource(b, trainers, noticeSource{
			raise:    func() { gcp.Set(cloud.GCPPreempted, "TRUE") },
			withdraw: func() { gcp.Set(cloud.GCPPreempted, "FALSE") },
		})
	})
	b.Run("aws", func(b *testing.B) {
		aws := cloud.AWS(b)
		n.WatchCloud(b, config.CloudAWS, aws)
		measureSource(b, trainers, noticeSource{
			pollInterval: awsPollInterval,
			raise:        func() { aws.Set(cloud.AWSSpot, cloud.SpotAction(time.Now().Add(2*time.Minute))) },
			withdraw:     func() { aws.Set(cloud.AWSSpot, "") },
		})
	})
	b.Run("azure", func(b *testing.B) {
		azure := cloud.Azure(b)
		n.WatchCloud(b, config.CloudAzure, azure)
		measureSource(b, trainers, noticeSource{
			pollInterval: azurePollInterval,
			raise: func() {
				event := cloud.AzureEvent("Preempt", cloud.AzureMachine, time.Now().Add(30*time.Second))
				azure.Set(cloud.AzureEvents, cloud.AzureDocument(event))
			},
			withdraw: func() { azure.Set(cloud.AzureEvents, cloud.AzureDocument()) },
		})
	})
	b.Run("logind", func(b *testing.B) {
		logind := n.StartLogind(b, 30*time.Second)
		measureSource(b, trainers, noticeSource{
			raise:    func() { require.NoError(b, logind.PowerOff(b.Context())) },
			withdraw: func() { require.NoError(b, logind.CancelShutdown(b.Context())) },
		})
	})
}
