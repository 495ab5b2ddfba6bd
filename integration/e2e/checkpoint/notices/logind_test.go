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

// logind would wait for an hour, so only the agent's release lets the test end.
func TestShutdownIsDelayedOnlyUntilWorkloadsFinish(t *testing.T) {
	n := suite.Node(t)
	logind := n.StartLogind(t, time.Hour)
	worker, idle := incident.NewSpotWorker("button", 2*time.Second, true), incident.Trainer("idle")
	worker.Pod.Spec.RestartPolicy = corev1.RestartPolicyAlways
	incident.RunTrainers(t, n, worker.Pod, worker.Trainer, worker.Uploader)
	bystander := incident.TrainerPod(string(idle), node.Guarded, node.Container("main", idle.Command(0)...))
	bystander.Annotations = nil
	incident.RunTrainers(t, n, bystander, idle)

	require.NoError(t, logind.Forge(t.Context()))
	// Nothing is to happen, and this gives it time to.
	time.Sleep(time.Second)
	require.Empty(t, worker.Trainer.Signals(), "a signal that is not logind's")

	require.NoError(t, logind.PowerOff(t.Context()))
	_, err := logind.WaitOff(t.Context())
	require.NoError(t, err)
	assert.True(t, worker.Uploaded())
	require.NoError(t, n.Refresh(t.Context(), worker.Pod))
	assert.True(t, slices.ContainsFunc(worker.Pod.Status.Conditions, func(c corev1.PodCondition) bool { return c.Type == corev1.DisruptionTarget }))
	assert.Equal(t, []string{incident.USR1}, worker.Trainer.Signals())
	assert.Equal(t, []string{incident.TERM}, worker.Uploader.Signals())
	assert.Empty(t, idle.Signals(), "a pod that has not opted in is left to systemd")
	for _, pod := range []*corev1.Pod{worker.Pod, bystander} {
		assert.Equal(t, journal.DetailNodeShutdown, incident.Why(t, pod, journal.KindNotice).Detail)
	}
	_, err = n.WaitEvent(t.Context(), worker.Pod, "not starting on a node that goes away")
	require.NoError(t, err)
	assert.Len(t, worker.Uploader.Marks("ready"), 1)

	require.NoError(t, logind.CancelShutdown(t.Context()))
	require.Eventually(t, func() bool { return len(worker.Trainer.Marks("ready")) == 2 }, node.Timeout(), 100*time.Millisecond)
}
