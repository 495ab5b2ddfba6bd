//go:build slow

package cgroupv2

import (
	"context"
	"errors"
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

// To containerd, kubelet's death is the cancellation of its calls.
func TestACancelledStartLeavesNothing(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	random := rand.New(rand.NewPCG(*seed, 0))
	requireNoLeaks := faults.ForbidLeaks(t, g)
	pod := newPod(g.Node)
	pod.Allocate(t, "main", granted)
	pod.Run(t, node.Guarded)

	cancelled, forgotten := 0, 0
	start := func(limit time.Duration) (took time.Duration, err error) {
		id := pod.Create(t, node.CRIContainer{Name: "main", Image: node.Image("base"), Command: []string{"true"}, Privileged: true})
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		defer time.AfterFunc(limit, cancel).Stop()
		took = bench.Timed(func() { _, err = g.Runtime.StartContainer(ctx, &cri.StartContainerRequest{ContainerId: id}) })
		require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "the container to go", func() error {
			_, err := g.Runtime.RemoveContainer(t.Context(), &cri.RemoveContainerRequest{ContainerId: id})
			// containerd forgets a task that was made just as the call ended, under the stock shim too.
			if err != nil && strings.Contains(err.Error(), "cannot delete running task") {
				forgotten++
				_, _ = node.Run(t.Context(), "ctr", "--namespace=k8s.io", "tasks", "delete", "--force", id)
			}
			return err
		}))
		return took, err
	}
	span, err := start(node.Timeout())
	require.NoError(t, err)
	for range 3 * *rounds {
		if _, err := start(time.Duration(random.Int64N(int64(span)))); err != nil {
			cancelled++
		}
	}
	t.Logf("%d starts were cancelled, and containerd forgot %d of their tasks", cancelled, forgotten)
	require.Positive(t, cancelled)
	require.NoError(t, errors.Join(pod.TryRemove(t.Context()), new(programs).removeCgroup(pod)))
	requireNoLeaks()
}
