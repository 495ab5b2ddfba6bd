package stop

import (
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/gpuguard/gpuguard/integration/incident"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/journal"
)

func TestDeletionSendsTheStopSignalAfterTheSave(t *testing.T) {
	n := suite.Node(t)
	trainer := incident.Trainer("deleted")
	container := node.Container("trainer", trainer.Command(time.Second, "-stay", "-answer", "ok")...)
	container.SecurityContext = &corev1.SecurityContext{RunAsUser: new(int64(1000)), ReadOnlyRootFilesystem: new(true)}
	pod := incident.TrainerPod(string(trainer), node.Guarded, container)
	incident.RunTrainers(t, n, pod, trainer)
	require.NoError(t, n.Delete(t.Context(), pod))

	require.Equal(t, []string{usr1, term}, trainer.Signals())
	assert.True(t, trainer.TraceLines("signal")[1].Time.After(trainer.TraceLines("saved")[0].Time))
	assert.Contains(t, trainer.TraceLines("notice")[0].Detail, `"kind":"stop"`)
	report := incident.Why(t, pod, journal.KindDone, journal.KindExit, journal.KindCause)
	assert.Equal(t, journal.CauseDeletion, report.Cause)
	assert.NotContains(t, incident.Kinds(report), journal.KindKill)
	assert.InDelta(t, 120, report.Timeline[0].GivenSeconds, 1,
		"the grace period comes from the deadline of kubelet's call")
	n.RequireNoLeftovers(t)
}

func TestForcedDeletionIsNotHeld(t *testing.T) {
	n := suite.Node(t)
	for name, flags := range map[string][]string{
		"short":  {"--grace-period=2"},
		"forced": {"--grace-period=0", "--force"},
	} {
		t.Run(name, func(t *testing.T) {
			trainer := incident.Trainer(name)
			pod := incident.TrainerPod(name, node.Guarded, node.Container("trainer", trainer.Command(forever)...))
			incident.RunTrainers(t, n, pod, trainer)
			node.Must(t, node.Run, append([]string{"kubectl", "delete", "pod", name, "--wait=false"}, flags...)...)

			report := incident.Why(t, pod, journal.KindKill, journal.KindExit, journal.KindCause)
			assert.NotContains(t, incident.Kinds(report), journal.KindHold)
			assert.Equal(t, journal.CauseDeletion, report.Cause)
			assert.Equal(t, usr1, trainer.Signals()[0])
		})
	}
}

func TestSignalReachesAWorkloadUnderAShell(t *testing.T) {
	n := suite.Node(t)
	trainer := incident.Trainer("wrapped")
	// Only the trainer must be signalled: SIGUSR1 would kill sleep, and the shell would not forward it.
	script := "sleep 1000 & " + strings.Join(trainer.Command(0), " ") + "; exit $?"
	pod := incident.TrainerPod(string(trainer), node.Guarded, node.Container("trainer", "sh", "-c", script))
	incident.RunTrainers(t, n, pod, trainer)
	require.NoError(t, n.Delete(t.Context(), pod))

	assert.Equal(t, []string{usr1}, trainer.Signals())
	assert.True(t, trainer.Saved())
	assert.Regexp(t, `sent SIGUSR1 to "workload" \(PID \d+\)\n`, node.Must(t, node.Run, "gpuguard", "why", pod.Name))
}

func TestStopContinuesWhenTheSignalledProcessExits(t *testing.T) {
	n := suite.Node(t)
	trainer := incident.Trainer("outlived")
	script := "trap 'exit 0' TERM; " + strings.Join(trainer.Command(0), " ") + " & sleep 1000 & wait"
	pod := incident.TrainerPod(string(trainer), node.Guarded, node.Container("runner", "sh", "-c", script))
	pod.Annotations["gpuguard.io/checkpoint-target"] = "name:tra?n"
	incident.RunTrainers(t, n, pod, trainer)
	require.NoError(t, n.Delete(t.Context(), pod))

	assert.True(t, trainer.Saved())
	report := incident.Why(t, pod, journal.KindDone, journal.KindExit)
	assert.NotContains(t, incident.Kinds(report), journal.KindTimeout)
}

func TestStopDoesNotWaitForAWorkloadWithoutAHandler(t *testing.T) {
	n := suite.Node(t)
	const script = "trap 'exit 0' TERM; touch /tmp/up; sleep 1000 & wait"
	pod := incident.TrainerPod("deaf", node.Guarded, node.Container("main", "sh", "-c", script))
	incident.RunTrainers(t, n, pod)
	node.Must(t, node.In(pod, "main"), "sh", "-c", "until [ -e /tmp/up ]; do sleep 0.1; done")
	require.NoError(t, n.Delete(t.Context(), pod))

	report := incident.Why(t, pod, journal.KindSignal, journal.KindExit)
	assert.NotContains(t, incident.Kinds(report), journal.KindTimeout)
	why := node.Must(t, node.Run, "gpuguard", "why", pod.Name)
	assert.Contains(t, why, "no process catches SIGUSR1")
	assert.NotContains(t, why, "reported as")
}

func TestSIGTERMAsTheCheckpointSignalIsSentOnce(t *testing.T) {
	n := suite.Node(t)
	trainer := incident.Trainer("once")
	pod := incident.TrainerPod(string(trainer), node.Guarded, node.Container("trainer", trainer.Command(forever)...))
	pod.Annotations["gpuguard.io/checkpoint-signal"] = "term"
	pod.Annotations["gpuguard.io/checkpoint-timeout"] = "1"
	pod.Spec.TerminationGracePeriodSeconds = new(int64(3))
	incident.RunTrainers(t, n, pod, trainer)
	require.NoError(t, n.Delete(t.Context(), pod))

	incident.Why(t, pod, journal.KindTimeout, journal.KindKill)
	assert.Equal(t, []string{term}, trainer.Signals())
}

func TestSaveSurvivesContainerdRestart(t *testing.T) {
	n := suite.Node(t)
	trainer := incident.Trainer("restart")
	container := node.Container("trainer", trainer.Command(8*time.Second)...)
	pod := incident.TrainerPod(string(trainer), node.Guarded, container)
	incident.RunTrainers(t, n, pod, trainer)
	node.Must(t, node.Run, "kubectl", "delete", "pod", pod.Name, "--wait=false")
	require.NoError(t, trainer.Wait(t.Context(), "signal"))
	n.Containerd.Stop(syscall.SIGKILL)
	require.NoError(t, n.Containerd.Start(t.Context()))
	require.NoError(t, n.Delete(t.Context(), pod))

	assert.True(t, trainer.Saved())
	assert.Equal(t, []string{usr1}, trainer.Signals())
}

func TestAuditModeOnlyRecords(t *testing.T) {
	n := suite.Node(t)
	node.Configure(t, "[checkpoint]\nmode = 'audit'")
	trainer := incident.Trainer("audited")
	pod := incident.TrainerPod(string(trainer), node.Guarded, node.Container("trainer", trainer.Command(0)...))
	incident.RunTrainers(t, n, pod, trainer)
	require.NoError(t, n.Delete(t.Context(), pod))

	assert.Equal(t, []string{term}, trainer.Signals())
	incident.Why(t, pod, journal.KindAudit)
}

func TestAMistypedAnnotationRefusesNoPodUnlessCheckpointIsEnforced(t *testing.T) {
	n := suite.Node(t)
	for _, mode := range []string{"audit", "off"} {
		node.Configure(t, "[checkpoint]\nmode = '"+mode+"'")
		pod := node.Pod("mistyped-"+mode, node.Guarded, node.Container("main"))
		pod.Annotations["gpuguard.io/checkpoint-singal"] = "SIGUSR1"
		n.RunPods(t, pod)
	}
	why := node.Must(t, node.Run, "gpuguard", "why", "mistyped-audit")
	assert.Contains(t, why, "would refuse the pod: annotation gpuguard.io/checkpoint-singal")
}
