//go:build slow

package cgroupv2

import (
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

// use is a process's, after each cycle.
type use struct{ megabytes, descriptors []float64 }

// fifths returns the medians of the second fifth of some samples, when caches have filled, and of the last.
func fifths(samples []float64) (early, late float64) {
	fifth := len(samples) / 5
	return bench.Quantile(samples[fifth:2*fifth], 0.5), bench.Quantile(samples[4*fifth:], 0.5)
}

// Each cycle is a whole pod, a container in a pod that stays, and a pull and removal through the gate.
func TestCyclesLeaveMemoryAndDescriptorsFlat(t *testing.T) {
	g, ctx := gatetest.New(t, suite.Node(t)), t.Context()
	require.NoError(t, incident.MakeTraceDir())
	requireNoLeaks := faults.ForbidLeaks(t, g)
	staying := newPod(g.Node)
	staying.Allocate(t, "main", granted)
	staying.Run(t, node.Guarded)
	pids := map[string]int{"shim": slices.Max(node.Processes(node.ShimPath())), "agent": g.Agent.PID(), "gate": g.Gate.PID()}
	uses := map[string]use{}
	var seen programs

	for cycle := range *cycles {
		pod, image := newPod(g.Node), fmt.Sprint("image-", cycle%20)
		node.WriteCheckpoint(t, staying.Entry("main", granted), pod.Entry("main", node.GPUs[1].UUID))
		g.PushSized(t, image, 1000)
		save := func(in *node.Sandbox) error {
			job := incident.Trainer(fmt.Sprint(in.UID(), "-", cycle))
			if err := runJob(ctx, in, job, "ready", job.Command(0)); err != nil || job.Saved() {
				return err
			}
			return errors.New("the job did not save")
		}
		var group errgroup.Group
		group.Go(func() error { return save(staying) })
		group.Go(func() error {
			return errors.Join(pod.TryRun(ctx, node.Guarded), save(pod), pod.TryRemove(ctx), seen.removeCgroup(pod))
		})
		group.Go(func() error {
			pullErr := g.Pull(ctx, image)
			_, err := g.Client.RemoveImage(ctx, &cri.RemoveImageRequest{Image: &cri.ImageSpec{Image: node.Image(image)}})
			return errors.Join(pullErr, err)
		})
		require.NoError(t, group.Wait(), "cycle %d", cycle)
		for name, pid := range pids {
			descriptors, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", pid))
			require.NoError(t, err)
			uses[name] = use{append(uses[name].megabytes, bench.Memory(t, pid, "RssAnon")), append(uses[name].descriptors, float64(len(descriptors)))}
		}
	}
	for name, use := range uses {
		earlyMB, lateMB := fifths(use.megabytes)
		early, late := fifths(use.descriptors)
		t.Logf("%s: %.1f to %.1f MB of its own, %.0f to %.0f descriptors", name, earlyMB, lateMB, early, late)
		assert.Less(t, lateMB/earlyMB, 1.25, "the memory of the %s", name)
		assert.LessOrEqual(t, late, early+2, "the descriptors of the %s", name)
	}
	staying.Remove(t)
	require.NoError(t, seen.removeCgroup(staying))
	seen.requireUnloaded(t)
	requireNoLeaks()
}
