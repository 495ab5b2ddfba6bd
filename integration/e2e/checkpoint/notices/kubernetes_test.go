package notices

import (
	"context"
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuguard/gpuguard/integration/incident"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/journal"
)

// The Job allows no retries, so it replaces its pod only if its pod failure policy
// matches. The trainer exits with status 0 as soon as it is signalled.
func TestJobPodFailurePolicyMatchesAnInterruption(t *testing.T) {
	n := suite.Node(t)
	n.RunController(t, "kube-controller-manager", "--controllers=job")
	trainer := incident.Trainer("batch")
	template := incident.TrainerPod("", node.Guarded, node.Container("trainer", trainer.Command(0)...))
	manifest, err := json.Marshal(batchv1.Job{
		TypeMeta:   metav1.TypeMeta{APIVersion: "batch/v1", Kind: "Job"},
		ObjectMeta: metav1.ObjectMeta{Name: "batch"},
		Spec: batchv1.JobSpec{
			BackoffLimit: new(int32(0)),
			PodFailurePolicy: &batchv1.PodFailurePolicy{Rules: []batchv1.PodFailurePolicyRule{{
				Action: batchv1.PodFailurePolicyActionIgnore,
				OnPodConditions: []batchv1.PodFailurePolicyOnPodConditionsPattern{
					{Type: corev1.DisruptionTarget, Status: corev1.ConditionTrue},
				},
			}}},
			Template: corev1.PodTemplateSpec{ObjectMeta: template.ObjectMeta, Spec: template.Spec},
		},
	})
	require.NoError(t, err)
	path := t.TempDir() + "/job.json"
	require.NoError(t, node.WriteFile(path, string(manifest)))
	require.NoError(t, incident.MakeTraceDir())
	node.Must(t, node.Run, "kubectl", "create", "--validate=false", "-f", path)
	t.Cleanup(func() {
		for _, args := range [][]string{{"job", "batch"}, {"pods", "--selector=job-name=batch"}} {
			_, err := node.Run(context.WithoutCancel(t.Context()), append([]string{"kubectl", "delete"}, args...)...)
			assert.NoError(t, err)
		}
	})
	require.NoError(t, trainer.Wait(t.Context(), "ready"))
	node.Notify(t, "--reason", "reclaim", "--in", "2m")

	require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "the Job to replace its pod", func() error {
		pods, err := n.API.Pods("default").List(t.Context(), metav1.ListOptions{LabelSelector: "job-name=batch"})
		if err != nil {
			return err
		}
		if len(pods.Items) < 2 {
			status := node.Must(t, node.Run, "kubectl", "get", "job", "batch", "--output=jsonpath={.status}")
			return fmt.Errorf("the Job's status is %s", status)
		}
		return nil
	}))
	finishedCounts := node.Must(t, node.Run,
		"kubectl", "get", "job", "batch", "--output=jsonpath={.status.failed}{.status.succeeded}")
	assert.Empty(t, finishedCounts)
}

func TestAPIServerOutageBlocksNoSignalAndLosesNoEvent(t *testing.T) {
	n := suite.Node(t)
	notified, stopped := incident.Trainer("cut-off"), incident.Trainer("stopped-unasked")
	notifiedPod := longRunningTrainerPod(notified)
	stoppedPod := incident.TrainerPod(string(stopped), node.Guarded, node.Container("trainer", stopped.Command(0)...))
	stoppedPod.Annotations["gpuguard.io/checkpoint-on"] = "stop"
	incident.RunTrainers(t, n, notifiedPod, notified)
	incident.RunTrainers(t, n, stoppedPod, stopped)
	thaw := n.APIServer.FreezeForTest(t)

	request := &cri.StopContainerRequest{ContainerId: node.ContainerID(stoppedPod), Timeout: 30}
	_, err := n.Runtime.StopContainer(t.Context(), request)
	require.NoError(t, err)
	assert.True(t, stopped.Saved())
	n.Agent.KillForTest(t)
	node.Notify(t, "--reason", "while both are away", "--in", "2m")
	incident.Why(t, notifiedPod, journal.KindDone)

	thaw()
	for range 2 {
		require.NoError(t, n.Agent.Restart(t.Context()))
		_, err = n.WaitEvent(t.Context(), notifiedPod, "said that it had saved")
		require.NoError(t, err)
		n.WaitCordon(t, true)
	}
	events := node.Must(t, node.Run,
		"kubectl", "get", "events", "--field-selector=involvedObject.name="+notifiedPod.Name)
	assert.Equal(t, 1, strings.Count(events, "while both are away"))
}
