package why

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/gpuguard/gpuguard/integration/incident"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/journal"
)

func TestWhyDistinguishesStopCauses(t *testing.T) {
	n := suite.Node(t)
	// withProbe adds a liveness probe that fails after triggerFailure has run.
	withProbe := func(policy corev1.RestartPolicy) func(*corev1.Pod) {
		return func(pod *corev1.Pod) {
			pod.Spec.RestartPolicy = policy
			pod.Spec.Containers[0].LivenessProbe = &corev1.Probe{
				ProbeHandler: corev1.ProbeHandler{
					Exec: &corev1.ExecAction{Command: []string{"test", "!", "-e", "/tmp/sick"}},
				},
				PeriodSeconds:    1,
				TimeoutSeconds:   60,
				FailureThreshold: 1,
			}
		}
	}
	triggerFailure := []string{"exec", "POD", "--", "touch", "/tmp/sick"}
	const waitForTrigger = "until [ -e /tmp/sick ]; do sleep 0.1; done; "

	for name, tc := range map[string]struct {
		editPod func(*corev1.Pod)
		// kubectlArgs is the command that stops the pod. POD stands for the pod's name.
		kubectlArgs []string
		// waitFor is the journal entry that completes the report.
		waitFor    journal.Kind
		wantCause  journal.Cause
		wantDetail journal.Detail
	}{
		"deleted": {
			editPod:     withProbe(corev1.RestartPolicyNever),
			kubectlArgs: []string{"delete", "pod", "POD"},
			waitFor:     journal.KindCause,
			wantCause:   journal.CauseDeletion,
		},
		"probed": {
			editPod:     withProbe(corev1.RestartPolicyNever),
			kubectlArgs: triggerFailure,
			waitFor:     journal.KindCause,
			wantCause:   journal.CauseProbeFailure,
		},
		"restarted": {
			editPod:     withProbe(corev1.RestartPolicyAlways),
			kubectlArgs: triggerFailure,
			waitFor:     journal.KindCause,
			wantCause:   journal.CauseProbeFailure,
		},
		"overdue": {
			editPod:     withProbe(corev1.RestartPolicyNever),
			kubectlArgs: []string{"patch", "pod", "POD", "--patch", `{"spec": {"activeDeadlineSeconds": 1}}`},
			waitFor:     journal.KindCause,
			wantCause:   journal.CauseDisruption,
			wantDetail:  journal.DetailDeadline,
		},
		"hungry": {
			editPod: func(pod *corev1.Pod) {
				container := &pod.Spec.Containers[0]
				container.Command = []string{"sh", "-c", waitForTrigger + "exec workload hog"}
				container.Resources.Limits = corev1.ResourceList{corev1.ResourceMemory: resource.MustParse("64Mi")}
			},
			kubectlArgs: triggerFailure,
			waitFor:     journal.KindOOM,
			wantCause:   journal.CauseOOM,
		},
		"failed": {
			editPod: func(pod *corev1.Pod) {
				pod.Spec.Containers[0].Command = []string{"sh", "-c", waitForTrigger + "sleep 1; exit 3"}
			},
			kubectlArgs: triggerFailure,
			waitFor:     journal.KindExit,
			wantCause:   journal.CauseOwnExit,
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			pod := node.Pod(name, node.Guarded, node.Container("main"))
			tc.editPod(pod)
			n.RunPods(t, pod)
			command := []string{"kubectl"}
			for _, arg := range tc.kubectlArgs {
				command = append(command, strings.Replace(arg, "POD", name, 1))
			}
			// Ignore the error: kubectl exec can fail because the container exits.
			_, _ = node.Run(t.Context(), command...)
			report := incident.Why(t, pod, tc.waitFor, journal.KindExit)
			assert.Equal(t, tc.wantCause, report.Cause)
			assert.Equal(t, tc.wantDetail, report.Detail)
		})
	}
}

func TestWhyReportsADrain(t *testing.T) {
	n := suite.Node(t)
	pod := node.Pod("drained", node.Guarded, node.Container("main"))
	pod.Labels = map[string]string{"drained": "yes"}
	n.RunPods(t, pod)
	readLog := node.FollowLog(t, pod, "main")
	node.Must(t, node.Run, "kubectl", "drain", node.Name, "--force", "--pod-selector=drained")
	node.Must(t, node.Run, "kubectl", "uncordon", node.Name)

	assert.Equal(t, journal.DetailDrain, incident.Why(t, pod, journal.KindCause).Detail)
	assert.Contains(t, readLog(), "gpuguard: stopped: the pod was evicted through the API")
}

func TestWhyReportsSchedulerPreemption(t *testing.T) {
	n := suite.Node(t)
	n.RunController(t, "kube-scheduler")
	node.Must(t, node.Run, "kubectl", "create", "priorityclass", "urgent", "--value=1000")
	trainer := incident.Trainer("victim")
	container := node.WithGPUs(node.Container("trainer", trainer.Command(0)...), len(node.GPUs))
	victim := incident.TrainerPod(string(trainer), node.Guarded, container)
	incident.RunTrainers(t, n, victim, trainer)
	urgent := node.Pod("urgent", node.Guarded, node.WithGPUs(node.Container("main"), 1))
	// Leave the placement to the scheduler, which must preempt the victim to free a GPU.
	urgent.Spec.NodeName = ""
	urgent.Spec.PriorityClassName = "urgent"
	n.RunPods(t, urgent)

	assert.Equal(t, journal.DetailSchedulerPreemption, incident.Why(t, victim, journal.KindCause).Detail)
	assert.True(t, trainer.Saved())
	_, err := n.WaitEvent(t.Context(), victim, "the scheduler preempted the pod")
	require.NoError(t, err)
}

func TestWorkloadKeepsItsOwnTerminationMessage(t *testing.T) {
	n := suite.Node(t)
	container := func(name, onSignal string, policy corev1.TerminationMessagePolicy) corev1.Container {
		tracePath := incident.Trainer(name).Path()
		script := "trap '" + onSignal + "; exit 0' USR1; echo 0 ready >" + tracePath + "; sleep 1000 & wait"
		c := node.Container(name, "sh", "-c", script)
		c.TerminationMessagePolicy = policy
		return c
	}
	pod := incident.TrainerPod("last-words", node.Guarded,
		container("a-silent", ":", corev1.TerminationMessageReadFile),
		container("b-speaks", "echo -n step 7 >/dev/termination-log", corev1.TerminationMessageReadFile),
		container("c-logs", "echo Traceback", corev1.TerminationMessageFallbackToLogsOnError))
	incident.RunTrainers(t, n, pod, "a-silent", "b-speaks", "c-logs")
	node.Notify(t, "--reason", "reclaim \x1b[2J", "--in", "60s")
	require.NoError(t, n.WaitEnded(t.Context(), pod))

	message := func(i int) string { return pod.Status.ContainerStatuses[i].State.Terminated.Message }
	assert.Contains(t, message(0), `gpuguard: notice from notify: "reclaim \x1b[2J"`)
	assert.Equal(t, "step 7", message(1))
	assert.Contains(t, message(2), "Traceback")
	assert.Contains(t, message(2), "gpuguard: notice: ")
}

func TestWhyDoesNotListAPodWhoseInitContainerHasExited(t *testing.T) {
	t.Parallel()
	n := suite.Node(t)
	pod := node.Pod("initialized", node.Guarded, node.Container("main"))
	pod.Spec.InitContainers = []corev1.Container{node.Container("init", "true")}
	n.RunPods(t, pod)

	assert.True(t, incident.Why(t, pod, journal.KindExit, journal.KindPodRunning).Running)
	assert.NotContains(t, node.Must(t, node.Run, "gpuguard", "why"), pod.Name)
	require.NoError(t, n.Delete(t.Context(), pod))
	assert.Equal(t, journal.CauseDeletion, incident.Why(t, pod, journal.KindCause).Cause)
}
