//go:build slow

package cgroupv2

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuguard/gpuguard/integration/bench"
	"github.com/gpuguard/gpuguard/integration/faults"
	"github.com/gpuguard/gpuguard/integration/gatetest"
	"github.com/gpuguard/gpuguard/integration/incident"
	"github.com/gpuguard/gpuguard/integration/node"
)

// resourceUsage holds one sample for each cycle of a process's anonymous memory and open file descriptors.
type resourceUsage struct {
	megabytes   []float64
	descriptors []float64
}

// withSample returns the usage with the current values of the process appended.
func (u resourceUsage) withSample(t *testing.T, pid int) resourceUsage {
	t.Helper()
	descriptors, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", pid))
	require.NoError(t, err)
	u.megabytes = append(u.megabytes, bench.Memory(t, pid, "RssAnon"))
	u.descriptors = append(u.descriptors, float64(len(descriptors)))
	return u
}

// earlyAndLateMedians returns the medians of the second fifth and the last fifth of the samples.
// It skips the first fifth, during which caches are still filling.
func earlyAndLateMedians(samples []float64) (early, late float64) {
	fifth := len(samples) / 5
	early = bench.Quantile(samples[fifth:2*fifth], 0.5)
	late = bench.Quantile(samples[4*fifth:], 0.5)
	return early, late
}

// runTrainer runs a trainer in the pod and stops it. It returns an error unless the trainer saved a checkpoint.
func runTrainer(ctx context.Context, pod *node.Sandbox, cycle int) error {
	trainer := incident.Trainer(fmt.Sprint(pod.UID(), "-", cycle))
	if err := runContainer(ctx, pod, trainer, "ready", trainer.Command(0)); err != nil {
		return err
	}
	if !trainer.Saved() {
		return errors.New("the trainer did not save a checkpoint")
	}
	return nil
}

// Each cycle does three things in parallel: it runs a container in a long-lived pod, it runs and removes a
// new pod, and it pulls and removes an image through the gate.
func TestMemoryAndDescriptorsDoNotGrowOverManyCycles(t *testing.T) {
	const (
		maxMemoryRatio      = 1.25
		maxExtraDescriptors = 2
	)
	g := gatetest.New(t, suite.Node(t))
	ctx := t.Context()
	require.NoError(t, incident.MakeTraceDir())
	requireNoLeaks := faults.NewLeakCheck(t, g)
	longLivedPod := newPod(g.Node)
	longLivedPod.Allocate(t, "main", grantedGPU)
	longLivedPod.Run(t, node.Guarded)
	pids := map[string]int{
		"shim":  slices.Max(node.Processes(node.ShimPath())),
		"agent": g.Agent.PID(),
		"gate":  g.Gate.PID(),
	}
	usages := map[string]resourceUsage{}
	var programs devicePrograms

	for cycle := range *cycles {
		pod := newPod(g.Node)
		image := fmt.Sprint("image-", cycle%20)
		node.WriteCheckpoint(t, longLivedPod.Entry("main", grantedGPU), pod.Entry("main", node.GPUs[1].UUID))
		g.PushSized(t, image, 1000)

		var group errgroup.Group
		group.Go(func() error { return runTrainer(ctx, longLivedPod, cycle) })
		group.Go(func() error {
			startErr := pod.TryRun(ctx, node.Guarded)
			trainerErr := runTrainer(ctx, pod, cycle)
			removeErr := removePod(ctx, pod, &programs)
			return errors.Join(startErr, trainerErr, removeErr)
		})
		group.Go(func() error {
			pullErr := g.Pull(ctx, image)
			request := &cri.RemoveImageRequest{Image: &cri.ImageSpec{Image: node.Image(image)}}
			_, removeErr := g.Client.RemoveImage(ctx, request)
			return errors.Join(pullErr, removeErr)
		})
		require.NoError(t, group.Wait(), "cycle %d", cycle)

		for name, pid := range pids {
			usages[name] = usages[name].withSample(t, pid)
		}
	}

	for name, usage := range usages {
		earlyMB, lateMB := earlyAndLateMedians(usage.megabytes)
		earlyFDs, lateFDs := earlyAndLateMedians(usage.descriptors)
		t.Logf("%s: %.1f to %.1f MB of anonymous memory, %.0f to %.0f descriptors",
			name, earlyMB, lateMB, earlyFDs, lateFDs)
		assert.Less(t, lateMB/earlyMB, maxMemoryRatio, "the memory of the %s grew", name)
		assert.LessOrEqual(t, lateFDs, earlyFDs+maxExtraDescriptors, "the %s has more open descriptors", name)
	}

	longLivedPod.Remove(t)
	require.NoError(t, removePodCgroup(longLivedPod, &programs))
	programs.requireUnloaded(t)
	requireNoLeaks()
}
