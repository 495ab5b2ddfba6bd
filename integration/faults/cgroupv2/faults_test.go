//go:build slow

package cgroupv2

import (
	"context"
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

func TestKillingTheShimOrContainerdAtARandomTimeLeaksNothing(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	random := rand.New(rand.NewPCG(*seed, 0))
	require.NoError(t, incident.MakeTraceDir())
	requireNoLeaks := faults.NewLeakCheck(t, g)
	var programs devicePrograms

	// runPod runs a pod until it ends or the fault breaks it, and then removes the pod as kubelet would.
	// It returns how long the pod took, and whether its workload ran.
	runPod := func(name string, injectFault func()) (elapsed time.Duration, ran bool) {
		pod := newPod(g.Node)
		prober := faults.GPUProber{Trainer: incident.Trainer(name)}
		pod.Allocate(t, "main", grantedGPU)
		ctx, cancel := context.WithCancel(t.Context())
		done := make(chan struct{})
		go func() {
			defer close(done)
			elapsed = bench.Timed(func() {
				if err := pod.TryRun(ctx, node.Guarded); err != nil {
					return
				}
				_ = runContainer(ctx, pod, prober.Trainer, "alive", prober.Command())
			})
		}()

		injectFault()
		// If the fault killed the prober before it wrote to its trace, runContainer would keep waiting for it.
		timer := time.AfterFunc(5*time.Second, cancel)
		defer timer.Stop()
		<-done

		require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "pod "+name+" to be removed", func() error {
			return removePod(t.Context(), pod, &programs)
		}))
		prober.RequireOpenedOnly(t, grantedGPU)
		requireNoLeaks()
		return elapsed, prober.Ran()
	}

	// Warm up with one pod, and then measure how long a pod takes without a fault.
	noFault := func() {}
	runPod("first", noFault)
	normalDuration, ran := runPod("undisturbed", noFault)
	require.True(t, ran)

	// The shim is chosen twice as often as containerd.
	targets := []string{"shim", "shim", "containerd"}
	workloadsRan := 0
	for round := range *rounds {
		// Multiplying two random numbers makes short delays more likely. Most of a pod's duration is the
		// grace period of its stop, and most of the work happens before that.
		delay := time.Duration(float64(normalDuration) * random.Float64() * random.Float64())
		target := targets[random.IntN(len(targets))]
		t.Logf("round %d: kill %s at %d ms", round, target, delay.Milliseconds())
		killTarget := func() {
			time.Sleep(delay)
			if target == "containerd" {
				g.Containerd.Stop(syscall.SIGKILL)
				require.NoError(t, g.Containerd.Start(t.Context()))
				return
			}
			for _, pid := range node.Processes(node.ShimPath()) {
				_ = syscall.Kill(pid, syscall.SIGKILL)
			}
		}
		_, ran := runPod(fmt.Sprint("round-", round), killTarget)
		if ran {
			workloadsRan++
		}
	}
	t.Logf("%d faults; %d came late enough for the workload to run; %d BPF programs were loaded",
		*rounds, workloadsRan, len(programs))
	programs.requireUnloaded(t)
}
