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

// Other deadlines are containerd's and kubelet's to keep. That of a hold is the shim's alone.
func TestAHoldEndsWithEveryDaemonDead(t *testing.T) {
	const hold = 6 * time.Second
	n := suite.Node(t)
	n.ClearDiskPressureLater(t)
	node.Configure(t, "checkpoint.max_hold = '"+hold.String()+"'")
	pod := newSentryPod("held", "base")
	pod.Spec.TerminationGracePeriodSeconds = new(int64(120))
	incident.RunTrainers(t, n, pod.Pod)
	require.NoError(t, pod.Wait(t.Context(), "alive"))
	require.NoError(t, n.LeaveFree(incident.PressureShare))
	incident.Why(t, pod.Pod, journal.KindHold)

	t.Run("alone", func(t *testing.T) {
		for _, daemon := range []*node.Daemon{n.Kubelet, n.Agent, n.Gate, n.Containerd} {
			daemon.KillFor(t)
		}
		require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "the job to be killed", func() error {
			if len(node.Processes(pod.Path())) > 0 {
				return errors.New("it runs")
			}
			return nil
		}))
	})
	alive := pod.Marks("alive")
	assert.InDelta(t, hold.Seconds(), alive[len(alive)-1].Time.Sub(pod.Marks("signal")[0].Time).Seconds(), 2)
	require.NoError(t, n.AwaitKubelet(t.Context()))
}
