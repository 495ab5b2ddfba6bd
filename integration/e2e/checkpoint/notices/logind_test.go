package notices

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/gpuguard/gpuguard/integration/incident"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/journal"
)

// logind's delay is one hour, so the test ends only if the agent releases its delay lock.
func TestShutdownIsDelayedOnlyUntilWorkloadsFinish(t *testing.T) {
	n := suite.Node(t)
	logind := n.StartLogind(t, time.Hour)
	worker := incident.NewSpotWorker("button", 2*time.Second, true)
	idle := incident.Trainer("idle")
	worker.Pod.Spec.RestartPolicy = corev1.RestartPolicyAlways
	incident.RunTrainers(t, n, worker.Pod, worker.Trainer, worker.Uploader)
	unannotatedPod := incident.TrainerPod(string(idle), node.Guarded, node.Container("main", idle.Command(0)...))
	unannotatedPod.Annotations = nil
	incident.RunTrainers(t, n, unannotatedPod, idle)

	require.NoError(t, logind.SendFakeShutdownSignal(t.Context()))
	// Give the agent time to react wrongly to the forged D-Bus signal.
	time.Sleep(time.Second)
	require.Empty(t, worker.Trainer.Signals(), "a forged shutdown signal must be ignored")

	require.NoError(t, logind.PowerOff(t.Context()))
	_, err := logind.WaitPowerOff(t.Context())
	require.NoError(t, err)
	assert.True(t, worker.Uploaded())
	require.NoError(t, n.Refresh(t.Context(), worker.Pod))
	assert.True(t, slices.ContainsFunc(worker.Pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.DisruptionTarget
	}))
	assert.Equal(t, []string{incident.USR1}, worker.Trainer.Signals())
	assert.Equal(t, []string{incident.TERM}, worker.Uploader.Signals())
	assert.Empty(t, idle.Signals(), "a pod that has not opted in is left to systemd")
	for _, pod := range []*corev1.Pod{worker.Pod, unannotatedPod} {
		assert.Equal(t, journal.DetailNodeShutdown, incident.Why(t, pod, journal.KindNotice).Detail)
	}
	n.WaitCordon(t, false)

	// Kubelet restarts the containers, and the shim neither refuses nor signals them.
	require.Eventually(t, func() bool {
		return len(worker.Trainer.TraceLines("ready")) == 2
	}, node.Timeout(), 100*time.Millisecond)
	require.NoError(t, logind.CancelShutdown(t.Context()))
	assert.Len(t, worker.Trainer.Signals(), 1)
}
