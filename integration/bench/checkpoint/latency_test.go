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
	target = 50 * time.Millisecond
	// quietPerPod lets the node finish with one round's Events before the next.
	quietPerPod = 60 * time.Millisecond
)

// fleet is the node's pods, each with one job that saves at once and stays.
type fleet []incident.Trainer

// grown returns a fleet of the given size.
func (f fleet) grown(b *testing.B, n *node.Node, size int) fleet {
	b.Helper()
	var pods []*corev1.Pod
	for i := len(f); i < size; i++ {
		job := incident.Trainer(fmt.Sprint("job-", i))
		pod := incident.TrainerPod(string(job), node.Guarded, node.Container("trainer", job.Command(0, "-stay", "-immortal")...))
		pod.Spec.HostNetwork, pod.Spec.TerminationGracePeriodSeconds = true, new(int64(3))
		f, pods = append(f, job), append(pods, pod)
	}
	require.NoError(b, incident.MakeTraceDir())
	require.NoError(b, n.Start(b.Context(), pods...))
	for _, job := range f[size-len(pods):] {
		require.NoError(b, job.Wait(b.Context(), "ready"))
	}
	return f
}

// time returns, for each job, how long after raise its handler ran.
func (f fleet) time(b *testing.B, raise func()) (latencies []time.Duration) {
	b.Helper()
	for _, job := range f {
		require.NoError(b, os.Truncate(job.Path(), 0))
	}
	// The random part keeps the rounds out of step with a poll.
	time.Sleep(time.Duration(len(f))*quietPerPod + rand.N(time.Second))
	raised := time.Now()
	raise()
	// Reading the traces would compete with the signals.
	time.Sleep(2 * time.Second)
	for _, job := range f {
		require.NoError(b, job.Wait(b.Context(), "signal"))
		latencies = append(latencies, job.Marks("signal")[0].Time.Sub(raised))
	}
	return latencies
}

// BenchmarkNotices times each source to the handlers of every pod. The floor, in
// the same run, is this program signalling the same processes in a loop.
func BenchmarkNotices(b *testing.B) {
	n := suite.Node(b)
	var jobs fleet
	for _, size := range []int{10, 100} {
		jobs = jobs.grown(b, n, size)
		b.Run(fmt.Sprint(size, "-pods"), func(b *testing.B) { benchmarkSources(b, n, jobs) })
	}
	b.Run("idle", func(b *testing.B) { benchmarkIdle(b, n) })
}

func benchmarkSources(b *testing.B, n *node.Node, jobs fleet) {
	b.Helper()
	run := func(b *testing.B, args ...string) {
		b.Helper()
		_, err := node.Run(b.Context(), args...)
		require.NoError(b, err)
	}
	measure := func(b *testing.B, interval time.Duration, raise, withdraw func()) {
		b.Helper()
		var latencies []time.Duration
		for b.Loop() {
			latencies = append(latencies, jobs.time(b, raise)...)
			withdraw()
			require.NoError(b, node.WaitNoNotices(b.Context()))
		}
		p99 := bench.Quantile(latencies, 0.99)
		b.ReportMetric(0, "ns/op")
		b.ReportMetric(bench.Milliseconds(bench.Quantile(latencies, 0.5)), "p50-ms")
		b.ReportMetric(bench.Milliseconds(p99), "p99-ms")
		b.ReportMetric(float64(p99)/float64(interval+target), "p99/target")
	}
	b.Run("floor", func(b *testing.B) {
		pids := node.Processes("-immortal")
		require.Len(b, pids, len(jobs))
		measure(b, 0, func() {
			for _, pid := range pids {
				require.NoError(b, syscall.Kill(pid, syscall.SIGUSR1))
			}
		}, func() {})
	})
	b.Run("notify", func(b *testing.B) {
		measure(b, 0, func() { run(b, "gpuguard", "notify", "--reason=reclaim", "--in=60s") }, func() { run(b, "gpuguard", "notify", "--cancel") })
	})
	b.Run("gcp", func(b *testing.B) {
		gcp := cloud.GCP(b)
		n.FollowCloud(b, config.CloudGCP, gcp)
		measure(b, 0, func() { gcp.Set(cloud.GCPPreempted, "TRUE") }, func() { gcp.Set(cloud.GCPPreempted, "FALSE") })
	})
	b.Run("aws", func(b *testing.B) {
		aws := cloud.AWS(b)
		n.FollowCloud(b, config.CloudAWS, aws)
		measure(b, 500*time.Millisecond, func() { aws.Set(cloud.AWSSpot, cloud.SpotAction(time.Now().Add(2*time.Minute))) }, func() { aws.Set(cloud.AWSSpot, "") })
	})
	b.Run("azure", func(b *testing.B) {
		azure := cloud.Azure(b)
		n.FollowCloud(b, config.CloudAzure, azure)
		measure(b, time.Second, func() {
			azure.Set(cloud.AzureEvents, cloud.AzureDocument(cloud.AzureEvent("Preempt", cloud.AzureMachine, time.Now().Add(30*time.Second))))
		}, func() { azure.Set(cloud.AzureEvents, cloud.AzureDocument()) })
	})
	b.Run("logind", func(b *testing.B) {
		logind := n.StartLogind(b, 30*time.Second)
		measure(b, 0, func() { require.NoError(b, logind.PowerOff(b.Context())) }, func() { require.NoError(b, logind.CancelShutdown(b.Context())) })
	})
}
