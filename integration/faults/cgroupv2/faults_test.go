//go:build slow

package cgroupv2

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/integration/bench"
	"github.com/gpuguard/gpuguard/integration/faults"
	"github.com/gpuguard/gpuguard/integration/gatetest"
	"github.com/gpuguard/gpuguard/integration/incident"
	"github.com/gpuguard/gpuguard/integration/node"
)

func TestAKillAtAnyMomentOfAPodLeavesNothing(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	random := rand.New(rand.NewPCG(*seed, 0))
	require.NoError(t, incident.MakeTraceDir())
	requireNoLeaks := faults.ForbidLeaks(t, g)
	var seen programs

	// life runs a pod to its end, or until a fault breaks it, and then removes it as kubelet would.
	life := func(name string, fault func()) (took time.Duration, ran bool) {
		pod, sentry := newPod(g.Node), faults.GPUProber{Trainer: incident.Trainer(name)}
		pod.Allocate(t, "main", granted)
		ctx, cancel := context.WithCancel(t.Context())
		ended := make(chan struct{})
		go func() {
			defer close(ended)
			took = bench.Timed(func() {
				if pod.TryRun(ctx, node.Guarded) == nil {
					_ = runJob(ctx, pod, sentry.Trainer, "alive", sentry.Command())
				}
			})
		}()
		fault()
		// A job that was killed before its first line would be waited for.
		defer time.AfterFunc(5*time.Second, cancel).Stop()
		<-ended
		require.NoError(t, node.Eventually(t.Context(), node.Timeout(), name+" to go", func() error {
			return errors.Join(pod.TryRemove(t.Context()), seen.removeCgroup(pod))
		}))
		sentry.RequireOpenedOnly(t, granted)
		requireNoLeaks()
		return took, sentry.Ran()
	}
	life("first", func() {})
	span, ran := life("undisturbed", func() {})
	require.True(t, ran)

	jobs := 0
	for round := range *rounds {
		// Most of the span is the stop's grace, and most of the work comes before it.
		moment := time.Duration(float64(span) * random.Float64() * random.Float64())
		victim := [...]string{"shim", "shim", "containerd"}[random.IntN(3)]
		t.Logf("round %d: kill %s at %d ms", round, victim, moment.Milliseconds())
		if _, ran := life(fmt.Sprint("round-", round), func() {
			time.Sleep(moment)
			if victim == "containerd" {
				g.Containerd.Stop(syscall.SIGKILL)
				require.NoError(t, g.Containerd.Start(t.Context()))
				return
			}
			for _, pid := range node.Processes(node.ShimPath()) {
				_ = syscall.Kill(pid, syscall.SIGKILL)
			}
		}); ran {
			jobs++
		}
	}
	t.Logf("%d faults; %d came late enough for the job to run; %d programs were loaded", *rounds, jobs, len(seen))
	seen.requireUnloaded(t)
}
