package notices

import (
	"context"
	"encoding/json"
	"errors"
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

// With no retries allowed, the Job lives on only if its policy matches. The trainer exits 0 at once.
func TestJobPodFailurePolicyMatchesAnInterruption(t *testing.T) {
	n := suite.Node(t)
	n.RunController(t, "kube-controller-manager", "--controllers=job")
	trainer := incident.Trainer("batch")
	template := incident.TrainerPod("", node.Guarded, node.Container("trainer", trainer.Command(0)...))
	manifest, err := json.Marshal(batchv1.Job{
		TypeMeta: metav1.TypeMeta{APIVersion: "batch/v1", Kind: "Job"}, ObjectMeta: metav1.ObjectMeta{Name: "batch"},
		Spec: batchv1.JobSpec{
			BackoffLimit: new(int32(0)),
			PodFailurePolicy: &batchv1.PodFailurePolicy{Rules: []batchv1.PodFailurePolicyRule{{
				Action:          batchv1.PodFailurePolicyActionIgnore,
				OnPodConditions: []batchv1.PodFailurePolicyOnPodConditionsPattern{{Type: corev1.DisruptionTarget, Status: corev1.ConditionTrue}},
			}}},
			Template: corev1.PodTemplateSpec{ObjectMeta: template.ObjectMeta, Spec: template.Spec},
		},
	})
	path := t.TempDir() + "/job.json"
	require.NoError(t, errors.Join(err, node.WriteFile(path, string(manifest)), incident.MakeTraceDir()))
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
		if err == nil && len(pods.Items) < 2 {
			return fmt.Errorf("it has %s", node.Must(t, node.Run, "kubectl", "get", "job", "batch", "--output=jsonpath={.status}"))
		}
		return err
	}))
	assert.Empty(t, node.Must(t, node.Run, "kubectl", "get", "job", "batch", "--output=jsonpath={.status.failed}{.status.succeeded}"))
}

func TestAPIServerOutageBlocksNoSignalAndLosesNoEvent(t *testing.T) {
	n := suite.Node(t)
	notified, stopped := incident.Trainer("cut-off"), incident.Trainer("stopped-unasked")
	pod, other := longRunningTrainerPod(notified), incident.TrainerPod(string(stopped), node.Guarded, node.Container("trainer", stopped.Command(0)...))
	other.Annotations["gpuguard.io/checkpoint-on"] = "stop"
	incident.RunTrainers(t, n, pod, notified)
	incident.RunTrainers(t, n, other, stopped)
	thaw := n.APIServer.FreezeFor(t)

	_, err := n.Runtime.StopContainer(t.Context(), &cri.StopContainerRequest{ContainerId: node.ContainerID(other), Timeout: 30})
	require.NoError(t, err)
	assert.True(t, stopped.Saved())
	n.Agent.KillFor(t)
	node.Notify(t, "--reason", "while both are away", "--in", "2m")
	incident.Why(t, pod, journal.KindDone)

	thaw()
	for range 2 {
		require.NoError(t, n.Agent.Restart(t.Context()))
		_, err = n.WaitEvent(t.Context(), pod, "said that it had saved")
		require.NoError(t, err)
		n.WaitCordon(t, true)
	}
	assert.Equal(t, 1, strings.Count(node.Must(t, node.Run, "kubectl", "get", "events", "--field-selector=involvedObject.name="+pod.Name), "while both are away"))
}
