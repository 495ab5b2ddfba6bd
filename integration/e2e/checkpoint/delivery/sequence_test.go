package delivery

import (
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

func TestSidecarUploadsTheCheckpointDuringEviction(t *testing.T) {
	n := suite.Node(t)
	n.ClearDiskPressureLater(t)
	workers := []incident.SpotWorker{
		incident.NewSpotWorker("ordinary", 4*time.Second, false),
		incident.NewSpotWorker("native", 4*time.Second, true),
	}
	for _, worker := range workers {
		incident.RunTrainers(t, n, worker.Pod, worker.Trainer, worker.Uploader)
	}
	require.NoError(t, n.LeaveFree(incident.PressureShare))
	for _, worker := range workers {
		require.NoError(t, n.WaitEnded(t.Context(), worker.Pod))
		assert.True(t, node.Evicted(worker.Pod))
		assert.True(t, worker.Uploaded(), worker.Pod.Name)
		assert.Equal(t, []string{incident.USR1}, worker.Trainer.Signals())
	}
}

func TestKillHoldSurvivesContainerdRestart(t *testing.T) {
	n := suite.Node(t)
	n.ClearDiskPressureLater(t)
	trainer := incident.Trainer("held")
	container := node.Container("trainer", trainer.Command(10*time.Second)...)
	pod := incident.TrainerPod(string(trainer), node.Guarded, container)
	incident.RunTrainers(t, n, pod, trainer)
	require.NoError(t, n.LeaveFree(incident.PressureShare))
	incident.Why(t, pod, journal.KindHold)
	n.Containerd.Stop(syscall.SIGKILL)
	require.NoError(t, n.Containerd.Start(t.Context()))
	require.NoError(t, n.WaitEnded(t.Context(), pod))

	assert.True(t, trainer.Saved())
	assert.Equal(t, []string{incident.USR1}, trainer.Signals())
	assert.Equal(t, corev1.PodFailed, pod.Status.Phase)
}

func TestSidecarStopWaitsForTheTrainersPreStopHook(t *testing.T) {
	t.Parallel()
	n := suite.Node(t)
	worker := incident.NewSpotWorker("hooked", time.Second, false)
	worker.Pod.Spec.Containers[0].Lifecycle = &corev1.Lifecycle{
		PreStop: &corev1.LifecycleHandler{Sleep: &corev1.SleepAction{Seconds: 3}},
	}
	incident.RunTrainers(t, n, worker.Pod, worker.Trainer, worker.Uploader)
	require.NoError(t, n.Delete(t.Context(), worker.Pod))
	assert.True(t, worker.Uploaded())
}

// The Go runtime installs a handler for SIGUSR1, so every Go program appears to
// catch the checkpoint signal, even a program that never saves.
func TestStopDoesNotWaitForAGoSidecarToSave(t *testing.T) {
	t.Parallel()
	n := suite.Node(t)
	trainer := incident.Trainer("beside-go")
	script := "trap 'sleep 1; exit 0' USR1; echo 0 ready >" + trainer.Path() + "; sleep 1000 & wait"
	pod := incident.TrainerPod(string(trainer), node.Guarded,
		node.Container("proxy"), node.Container("trainer", "sh", "-c", script))
	pod.Spec.TerminationGracePeriodSeconds = new(int64(30))
	incident.RunTrainers(t, n, pod, trainer)
	require.NoError(t, n.Delete(t.Context(), pod))
	report := incident.Why(t, pod, journal.KindExit)
	assert.NotContains(t, incident.Kinds(report), journal.KindTimeout)
}

func TestImageStopSignalIsSentAfterTheSave(t *testing.T) {
	t.Parallel()
	n := suite.Node(t)
	require.NoError(t, n.PushImageWithStopSignal("quits", "SIGQUIT"))
	trainer := incident.Trainer("quits")
	container := node.Container("trainer", trainer.Command(time.Second, "-stay", "-answer", "ok")...)
	container.Image = node.Image("quits")
	pod := incident.TrainerPod(string(trainer), node.Guarded, container)
	incident.RunTrainers(t, n, pod, trainer)
	require.NoError(t, n.Delete(t.Context(), pod))

	require.Equal(t, []string{incident.USR1, "quit"}, trainer.Signals())
	assert.True(t, trainer.TraceLines("signal")[1].Time.After(trainer.TraceLines("saved")[0].Time))
}

func TestPausedContainerIsResumedToSave(t *testing.T) {
	t.Parallel()
	n := suite.Node(t)
	trainer := incident.Trainer("paused")
	pod := incident.TrainerPod(string(trainer), node.Guarded, node.Container("trainer", trainer.Command(time.Second)...))
	pod.Spec.TerminationGracePeriodSeconds = new(int64(20))
	incident.RunTrainers(t, n, pod, trainer)
	node.Must(t, node.Run, "ctr", "--namespace=k8s.io", "task", "pause", node.ContainerID(pod))
	require.NoError(t, n.Delete(t.Context(), pod))
	assert.True(t, trainer.Saved())
}

func TestMisbehavingWorkloadIsKilledWithoutAHold(t *testing.T) {
	t.Parallel()
	n := suite.Node(t)
	for name, onSignal := range map[string]string{
		"ignores":     ":",
		"floods-fifo": "cat /dev/zero >/run/gpuguard/done",
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			trainer := incident.Trainer(name)
			pod := incident.TrainerPod(name, node.Guarded, node.Container("trainer", "sh", "-c",
				"trap '"+onSignal+"' USR1; echo 0 ready >"+trainer.Path()+"; while :; do sleep 1000 & wait; done"))
			pod.Spec.TerminationGracePeriodSeconds = new(int64(3))
			incident.RunTrainers(t, n, pod, trainer)
			require.NoError(t, n.Delete(t.Context(), pod))
			report := incident.Why(t, pod, journal.KindSignal, journal.KindKill, journal.KindExit)
			assert.NotContains(t, incident.Kinds(report), journal.KindHold)
		})
	}
}

// While containerd is frozen, nothing reads the container's log, so the workload fills the log pipe.
func TestFullLogPipeDoesNotDelayTheSignal(t *testing.T) {
	n := suite.Node(t)
	trainer := incident.Trainer("chatty")
	// The unusual byte count lets the test find the writer by its command line.
	writer := "(until [ -e " + trainer.Path() + ".go ]; do sleep 0.1; done; /bin/head -c 2000001 /dev/zero >&2)"
	script := writer + " & exec " + shellCommand(trainer.Command(0))
	pod := incident.TrainerPod(string(trainer), node.Guarded, node.Container("trainer", "sh", "-c", script))
	incident.RunTrainers(t, n, pod, trainer)
	thaw := n.Containerd.FreezeForTest(t)
	require.NoError(t, node.WriteFile(trainer.Path()+".go", ""))
	require.Eventually(t, func() bool { return len(node.Processes("2000001")) > 0 }, node.Timeout(), 10*time.Millisecond)
	time.Sleep(time.Second)
	require.NotEmpty(t, node.Processes("2000001"), "the writer must be blocked on the full pipe")

	assert.Contains(t, node.Notify(t, "--reason", "reclaim", "--in", "60s"), "signalled: 1")
	require.NoError(t, trainer.Wait(t.Context(), "saved"))
	thaw()
}
