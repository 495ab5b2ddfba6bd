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
	failingProbe := func(policy corev1.RestartPolicy) func(*corev1.Pod) {
		return func(pod *corev1.Pod) {
			pod.Spec.RestartPolicy = policy
			pod.Spec.Containers[0].LivenessProbe = &corev1.Probe{
				ProbeHandler: corev1.ProbeHandler{Exec: &corev1.ExecAction{Command: []string{"test", "!", "-e", "/tmp/sick"}}}, PeriodSeconds: 1, TimeoutSeconds: 60, FailureThreshold: 1,
			}
		}
	}
	triggerFailure := []string{"exec", "POD", "--", "touch", "/tmp/sick"}
	for name, c := range map[string]struct {
		edit    func(*corev1.Pod)
		kubectl []string
		last    journal.Kind
		cause   journal.Cause
		detail  journal.Detail
	}{
		"deleted":   {failingProbe(corev1.RestartPolicyNever), []string{"delete", "pod", "POD"}, journal.KindCause, journal.CauseDeletion, ""},
		"probed":    {failingProbe(corev1.RestartPolicyNever), triggerFailure, journal.KindCause, journal.CauseProbeFailure, ""},
		"restarted": {failingProbe(corev1.RestartPolicyAlways), triggerFailure, journal.KindCause, journal.CauseProbeFailure, ""},
		"overdue": {
			failingProbe(corev1.RestartPolicyNever),
			[]string{"patch", "pod", "POD", "--patch", `{"spec": {"activeDeadlineSeconds": 1}}`},
			journal.KindCause, journal.CauseDisruption, journal.DetailDeadline,
		},
		"hungry": {func(pod *corev1.Pod) {
			pod.Spec.Containers[0].Command = []string{"sh", "-c", "until [ -e /tmp/sick ]; do sleep 0.1; done; exec workload hog"}
			pod.Spec.Containers[0].Resources.Limits = corev1.ResourceList{corev1.ResourceMemory: resource.MustParse("64Mi")}
		}, triggerFailure, journal.KindOOM, journal.CauseOOM, ""},
		"failed": {func(pod *corev1.Pod) {
			pod.Spec.Containers[0].Command = []string{"sh", "-c", "until [ -e /tmp/sick ]; do sleep 0.1; done; sleep 1; exit 3"}
		}, triggerFailure, journal.KindExit, journal.CauseOwnExit, ""},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			pod := node.Pod(name, node.Guarded, node.Container("main"))
			c.edit(pod)
			n.RunPods(t, pod)
			command := []string{"kubectl"}
			for _, arg := range c.kubectl {
				command = append(command, strings.Replace(arg, "POD", name, 1))
			}
			// An exec can die with its container.
			_, _ = node.Run(t.Context(), command...)
			report := incident.Why(t, pod, c.last, journal.KindExit)
			assert.Equal(t, c.cause, report.Cause)
			assert.Equal(t, c.detail, report.Detail)
		})
	}
}

func TestWhyReportsADrain(t *testing.T) {
	n := suite.Node(t)
	pod := node.Pod("drained", node.Guarded, node.Container("main"))
	pod.Labels = map[string]string{"drained": "yes"}
	n.RunPods(t, pod)
	log := node.FollowLog(t, pod, "main")
	node.Must(t, node.Run, "kubectl", "drain", node.Name, "--force", "--pod-selector=drained")
	node.Must(t, node.Run, "kubectl", "uncordon", node.Name)

	assert.Equal(t, journal.DetailDrain, incident.Why(t, pod, journal.KindCause).Detail)
	assert.Contains(t, log(), "gpuguard: stopped: the pod was evicted through the API")
}

func TestWhyReportsSchedulerPreemption(t *testing.T) {
	n := suite.Node(t)
	n.RunController(t, "kube-scheduler")
	node.Must(t, node.Run, "kubectl", "create", "priorityclass", "urgent", "--value=1000")
	trainer := incident.Trainer("victim")
	victim := incident.TrainerPod(string(trainer), node.Guarded, node.WithGPUs(node.Container("trainer", trainer.Command(0)...), len(node.GPUs)))
	incident.RunTrainers(t, n, victim, trainer)
	urgent := node.Pod("urgent", node.Guarded, node.WithGPUs(node.Container("main"), 1))
	urgent.Spec.NodeName, urgent.Spec.PriorityClassName = "", "urgent"
	n.RunPods(t, urgent)

	assert.Equal(t, journal.DetailSchedulerPreemption, incident.Why(t, victim, journal.KindCause).Detail)
	assert.True(t, trainer.Saved())
	_, err := n.WaitEvent(t.Context(), victim, "the scheduler preempted the pod")
	require.NoError(t, err)
}

func TestWorkloadKeepsItsOwnTerminationMessage(t *testing.T) {
	n := suite.Node(t)
	container := func(name, onSignal string, policy corev1.TerminationMessagePolicy) corev1.Container {
		c := node.Container(name, "sh", "-c", "trap '"+onSignal+"; exit 0' USR1; echo 0 ready >"+incident.Trainer(name).Path()+"; sleep 1000 & wait")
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
