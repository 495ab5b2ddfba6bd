//go:build slow

package kubernetes

import (
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/integration/incident"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/journal"
)

// containerd and kubelet enforce the other deadlines of a stop, but only the shim enforces checkpoint.max_hold.
func TestShimEnforcesMaxHoldWhileAllDaemonsAreDown(t *testing.T) {
	const maxHold = 6 * time.Second
	n := suite.Node(t)
	n.ClearDiskPressureLater(t)
	node.Configure(t, "checkpoint.max_hold = '"+maxHold.String()+"'")
	pod := newProberPod("held", "base")
	pod.Spec.TerminationGracePeriodSeconds = new(int64(120))
	incident.RunTrainers(t, n, pod.Pod)
	require.NoError(t, pod.Wait(t.Context(), "alive"))

	// Cause an eviction, and wait until the shim has started the hold.
	require.NoError(t, n.LeaveFree(incident.PressureShare))
	incident.Why(t, pod.Pod, journal.KindHold)

	// The daemons are restarted when this subtest ends.
	t.Run("daemons are down", func(t *testing.T) {
		for _, daemon := range []*node.Daemon{n.Kubelet, n.Agent, n.Gate, n.Containerd} {
			daemon.KillForTest(t)
		}
		require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "the workload to be killed", func() error {
			if len(node.Processes(pod.Path())) > 0 {
				return errors.New("the workload is still running")
			}
			return nil
		}))
	})

	heartbeats := pod.TraceLines("alive")
	lastAliveAt := heartbeats[len(heartbeats)-1].Time
	signalledAt := pod.TraceLines("signal")[0].Time
	assert.InDelta(t, maxHold.Seconds(), lastAliveAt.Sub(signalledAt).Seconds(), 2)
	require.NoError(t, n.WaitKubelet(t.Context()))
}
