package stop

import (
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/gpuguard/gpuguard/integration/incident"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/kubeapi"
)

func TestExitCodeOfAnInterruptedWorkload(t *testing.T) {
	n := suite.Node(t)
	cases := []struct {
		trainer incident.Trainer
		flags   []string
		// exitCode is the value of the interrupted-exit-code annotation.
		exitCode string
		want     int32
	}{
		{trainer: "interrupted", want: 143},
		{trainer: "own-code", exitCode: "75", want: 75},
		{trainer: "kept", exitCode: "keep", want: 0},
		{trainer: "finished", flags: []string{"-answer", "finished"}, want: 0},
	}
	var pods []*corev1.Pod
	for _, tc := range cases {
		container := node.Container("trainer", tc.trainer.Command(0, tc.flags...)...)
		pod := incident.TrainerPod(string(tc.trainer), node.Guarded, container)
		if tc.exitCode != "" {
			pod.Annotations["gpuguard.io/interrupted-exit-code"] = tc.exitCode
		}
		incident.RunTrainers(t, n, pod, tc.trainer)
		pods = append(pods, pod)
	}
	assert.Contains(t, node.Notify(t, "--reason", "spot reclaim\n\x1b[2J", "--in", "60s"), "Containers signalled: 4")

	for i, pod := range pods {
		require.NoError(t, n.WaitEnded(t.Context(), pod))
		assert.Equal(t, cases[i].want, pod.Status.ContainerStatuses[0].State.Terminated.ExitCode, pod.Name)
		assert.Equal(t, cases[i].want == 0, pod.Status.Phase == corev1.PodSucceeded, pod.Name)
	}
	log := node.Must(t, node.Run, "kubectl", "logs", "interrupted")
	assert.Regexp(t, `^gpuguard: notice: "spot reclaim\\n\\x1b\[2J"; sending SIGUSR1 with [\d.]+ s to save\n$`, log)
	assert.Contains(t, cases[0].trainer.TraceLines("notice")[0].Detail, `"source":"notify"`)
	assert.Equal(t, journal.CauseNotice, incident.Why(t, pods[0], journal.KindExit).Cause)
	_, err := n.WaitEvent(t.Context(), pods[0], "spot reclaim")
	require.NoError(t, err)
}

func TestInterruptedWorkloadFailsEvenIfItsShimDies(t *testing.T) {
	n := suite.Node(t)
	trainer := incident.Trainer("unheard")
	pod := incident.TrainerPod(string(trainer), node.Guarded, node.Container("trainer", trainer.Command(0)...))
	incident.RunTrainers(t, n, pod, trainer)
	shims := node.Processes(node.ShimPath())
	require.Len(t, shims, 1)
	n.Containerd.KillForTest(t)
	node.Must(t, node.Run, "gpuguard", "notify", "--reason=reclaimed", "--in=60s")
	defer node.Must(t, node.Run, "gpuguard", "notify", "--cancel")
	incident.Why(t, pod, journal.KindExit)
	require.NoError(t, syscall.Kill(shims[0], syscall.SIGKILL))
	require.NoError(t, n.Containerd.Start(t.Context()))

	require.NoError(t, n.WaitEnded(t.Context(), pod))
	assert.True(t, trainer.Saved())
	assert.Equal(t, corev1.PodFailed, pod.Status.Phase)
}

func TestNotifySignalsOnceUntilTheNoticeIsWithdrawn(t *testing.T) {
	n := suite.Node(t)
	trainer, stopOnly := incident.Trainer("rearmed"), incident.Trainer("bystander")
	container := node.Container("trainer", trainer.Command(0, "-stay", "-answer", "ok")...)
	pod := incident.TrainerPod(string(trainer), node.Guarded, container)
	stopOnlyPod := incident.TrainerPod(string(stopOnly), node.Guarded, node.Container("trainer", stopOnly.Command(0)...))
	stopOnlyPod.Annotations["gpuguard.io/checkpoint-on"] = "stop"
	incident.RunTrainers(t, n, pod, trainer)
	incident.RunTrainers(t, n, stopOnlyPod, stopOnly)

	assert.Contains(t, node.Notify(t, "--reason", "advice", "--warning"), "signalled: 0")
	assert.Contains(t, node.Notify(t, "--reason", "maintenance", "--in", "2h"), "signalled: 0")
	assert.Contains(t, node.Notify(t, "--reason", "reclaim", "--in", "90"), "signalled: 1")
	assert.Contains(t, node.Notify(t, "--reason", "reclaim again", "--in", "80"), "signalled: 0")
	incident.Why(t, pod, journal.KindDone)
	n.WaitCordon(t, true)

	assert.Contains(t, node.Notify(t, "--cancel"), "withdrawn")
	n.WaitCordon(t, false)
	node.Must(t, node.In(pod, "trainer"), "test", "!", "-e", "/run/gpuguard/notice.json")
	assert.Contains(t, node.Notify(t, "--reason", "for real", "--in", "60s"), "signalled: 1")
	// The trainer goes on working after its save.
	time.Sleep(2 * time.Second)
	require.NoError(t, n.Delete(t.Context(), pod))
	assert.Equal(t, []string{usr1, usr1, usr1, term}, trainer.Signals(), "the stop must signal the trainer again")
	assert.Empty(t, stopOnly.Signals())
}

func TestAgentRemovesOnlyItsOwnCordon(t *testing.T) {
	n := suite.Node(t)
	n.WaitCordon(t, false)
	client, err := kubeapi.New(node.KubeletKubeconfig, node.Name)
	require.NoError(t, err)
	n.Agent.KillForTest(t)
	node.Must(t, node.Run, "kubectl", "cordon", node.Name)
	for _, cordon := range []bool{true, false} {
		changed, err := client.SetCordon(t.Context(), cordon)
		require.NoError(t, err)
		assert.False(t, changed)
	}
	n.WaitCordon(t, true)

	// The agent removes its own cordon even if the notice disappeared while the
	// agent was down, as happens in a reboot.
	node.Must(t, node.Run, "kubectl", "uncordon", node.Name)
	_, err = client.SetCordon(t.Context(), true)
	require.NoError(t, err)
	n.WaitCordon(t, true)
	require.NoError(t, n.Agent.Start(t.Context()))
	n.WaitCordon(t, false)
}

func TestNotifyWorksWithTheAgentDown(t *testing.T) {
	n := suite.Node(t)
	n.Agent.KillForTest(t)
	node.Configure(t, "[checkpoint.defaults]\ncheckpoint-signal = 10\ncheckpoint-on = 'warning'")
	trainer := incident.Trainer("by-default")
	pod := incident.TrainerPod(string(trainer), node.Guarded, node.Container("trainer", trainer.Command(0)...))
	pod.Annotations = nil
	incident.RunTrainers(t, n, pod, trainer)

	assert.Contains(t, node.Notify(t, "--reason", "rebalance", "--warning"), "signalled: 1")
	require.NoError(t, trainer.Wait(t.Context(), "saved"))
}

func TestAWithdrawalOrAWarningDoesNotMakeAnInterruptionASuccess(t *testing.T) {
	n := suite.Node(t)
	for name, flags := range map[incident.Trainer][]string{"withdrawn": {"--in", "60s"}, "warned": {"--warning"}} {
		pod := incident.TrainerPod(string(name), node.Guarded, node.Container("trainer", name.Command(time.Second)...))
		pod.Annotations["gpuguard.io/checkpoint-on"] = "notice,warning"
		incident.RunTrainers(t, n, pod, name)
		node.Notify(t, append(flags, "--reason", "false alarm")...)
		node.Notify(t, "--cancel")

		require.NoError(t, n.WaitEnded(t.Context(), pod))
		assert.Equal(t, corev1.PodFailed, pod.Status.Phase, name)
		isDisruption := func(c corev1.PodCondition) bool { return c.Type == corev1.DisruptionTarget }
		assert.True(t, slices.ContainsFunc(pod.Status.Conditions, isDisruption), name)
		assert.Equal(t, journal.CauseNotice, incident.Why(t, pod, journal.KindExit).Cause, name)
	}
}
