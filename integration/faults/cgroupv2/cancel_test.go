//go:build slow

package cgroupv2

import (
	"context"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuguard/gpuguard/integration/bench"
	"github.com/gpuguard/gpuguard/integration/faults"
	"github.com/gpuguard/gpuguard/integration/gatetest"
	"github.com/gpuguard/gpuguard/integration/node"
)

// This test simulates a crash of kubelet, which containerd sees as the cancellation of kubelet's calls.
func TestCancelledStartContainerLeaksNothing(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	random := rand.New(rand.NewPCG(*seed, 0))
	requireNoLeaks := faults.NewLeakCheck(t, g)
	pod := newPod(g.Node)
	pod.Allocate(t, "main", grantedGPU)
	pod.Run(t, node.Guarded)

	var cancelledStarts, untrackedTasks int
	// startAndRemove starts a container, cancels the call after the timeout, and removes the container.
	// It returns the duration and the error of the StartContainer call.
	startAndRemove := func(timeout time.Duration) (time.Duration, error) {
		id := pod.Create(t, node.CRIContainer{
			Name:       "main",
			Image:      node.Image("base"),
			Command:    []string{"true"},
			Privileged: true,
		})
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		timer := time.AfterFunc(timeout, cancel)
		defer timer.Stop()
		var startErr error
		elapsed := bench.Timed(func() {
			_, startErr = g.Runtime.StartContainer(ctx, &cri.StartContainerRequest{ContainerId: id})
		})

		require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "the container to be removed", func() error {
			_, err := g.Runtime.RemoveContainer(t.Context(), &cri.RemoveContainerRequest{ContainerId: id})
			// containerd loses track of a task that was created just as the call was cancelled.
			// This happens with the stock shim too.
			if err != nil && strings.Contains(err.Error(), "cannot delete running task") {
				untrackedTasks++
				_, _ = node.Run(t.Context(), "ctr", "--namespace=k8s.io", "tasks", "delete", "--force", id)
			}
			return err
		}))
		return elapsed, startErr
	}

	normalDuration, err := startAndRemove(node.Timeout())
	require.NoError(t, err)
	for range 3 * *rounds {
		timeout := time.Duration(random.Int64N(int64(normalDuration)))
		if _, err := startAndRemove(timeout); err != nil {
			cancelledStarts++
		}
	}
	t.Logf("%d starts were cancelled, and containerd lost track of %d of their tasks", cancelledStarts, untrackedTasks)
	require.Positive(t, cancelledStarts)

	var programs devicePrograms
	require.NoError(t, removePod(t.Context(), pod, &programs))
	requireNoLeaks()
}
