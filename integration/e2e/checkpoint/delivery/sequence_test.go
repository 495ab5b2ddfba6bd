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

func TestAnUploaderSendsTheArtifactOnAnEviction(t *testing.T) {
	n := suite.Node(t)
	n.ClearDiskPressureLater(t)
	workers := []incident.SpotWorker{incident.NewSpotWorker("ordinary", 4*time.Second, false), incident.NewSpotWorker("native", 4*time.Second, true)}
	for _, w := range workers {
		incident.RunTrainers(t, n, w.Pod, w.Trainer, w.Uploader)
	}
	require.NoError(t, n.LeaveFree(incident.PressureShare))
	for _, w := range workers {
		require.NoError(t, n.WaitEnded(t.Context(), w.Pod))
		assert.True(t, node.Evicted(w.Pod))
		assert.True(t, w.Uploaded(), w.Pod.Name)
		assert.Equal(t, []string{incident.USR1}, w.Trainer.Signals())
	}
}

func TestAHoldOutlivesContainerd(t *testing.T) {
	n := suite.Node(t)
	n.ClearDiskPressureLater(t)
	job := incident.Trainer("held")
	pod := incident.TrainerPod(string(job), node.Guarded, node.Container("trainer", job.Command(10*time.Second)...))
	incident.RunTrainers(t, n, pod, job)
	require.NoError(t, n.LeaveFree(incident.PressureShare))
	incident.Why(t, pod, journal.KindHold)
	n.Containerd.Stop(syscall.SIGKILL)
	require.NoError(t, n.Containerd.Start(t.Context()))
	require.NoError(t, n.WaitEnded(t.Context(), pod))

	assert.True(t, job.Saved())
	assert.Equal(t, []string{incident.USR1}, job.Signals())
	assert.Equal(t, corev1.PodFailed, pod.Status.Phase)
}

func TestAnUploaderWaitsForTheSaversPreStopHook(t *testing.T) {
	t.Parallel()
	n := suite.Node(t)
	w := incident.NewSpotWorker("hooked", time.Second, false)
	w.Pod.Spec.Containers[0].Lifecycle = &corev1.Lifecycle{PreStop: &corev1.LifecycleHandler{Sleep: &corev1.SleepAction{Seconds: 3}}}
	incident.RunTrainers(t, n, w.Pod, w.Trainer, w.Uploader)
	require.NoError(t, n.Delete(t.Context(), w.Pod))
	assert.True(t, w.Uploaded())
}

// Every Go program seems to catch the signal.
func TestAGoSidecarIsNotTakenForASaver(t *testing.T) {
	t.Parallel()
	n := suite.Node(t)
	job := incident.Trainer("beside-go")
	pod := incident.TrainerPod(string(job), node.Guarded, node.Container("proxy"),
		node.Container("trainer", "sh", "-c", "trap 'sleep 1; exit 0' USR1; echo 0 ready >"+job.Path()+"; sleep 1000 & wait"))
	pod.Spec.TerminationGracePeriodSeconds = new(int64(30))
	incident.RunTrainers(t, n, pod, job)
	require.NoError(t, n.Delete(t.Context(), pod))
	assert.NotContains(t, incident.Kinds(incident.Why(t, pod, journal.KindExit)), journal.KindTimeout)
}

func TestAnImagesStopSignalFollowsTheSave(t *testing.T) {
	t.Parallel()
	n := suite.Node(t)
	require.NoError(t, n.PushImageWithStopSignal("quits", "SIGQUIT"))
	job := incident.Trainer("quits")
	container := node.Container("trainer", job.Command(time.Second, "-stay", "-answer", "ok")...)
	container.Image = node.Image("quits")
	pod := incident.TrainerPod(string(job), node.Guarded, container)
	incident.RunTrainers(t, n, pod, job)
	require.NoError(t, n.Delete(t.Context(), pod))

	require.Equal(t, []string{incident.USR1, "quit"}, job.Signals())
	assert.True(t, job.Marks("signal")[1].Time.After(job.Marks("saved")[0].Time))
}

func TestAPausedJobIsWokenToSave(t *testing.T) {
	t.Parallel()
	n := suite.Node(t)
	job := incident.Trainer("paused")
	pod := incident.TrainerPod(string(job), node.Guarded, node.Container("trainer", job.Command(time.Second)...))
	pod.Spec.TerminationGracePeriodSeconds = new(int64(20))
	incident.RunTrainers(t, n, pod, job)
	node.Must(t, node.Run, "ctr", "--namespace=k8s.io", "task", "pause", node.ContainerID(pod))
	require.NoError(t, n.Delete(t.Context(), pod))
	assert.True(t, job.Saved())
}

func TestAJobThatMisbehavesEndsOnTime(t *testing.T) {
	t.Parallel()
	n := suite.Node(t)
	for name, onSignal := range map[string]string{
		"ignores":     ":",
		"floods-fifo": "cat /dev/zero >/run/gpuguard/done",
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			job := incident.Trainer(name)
			pod := incident.TrainerPod(name, node.Guarded, node.Container("trainer", "sh", "-c",
				"trap '"+onSignal+"' USR1; echo 0 ready >"+job.Path()+"; while :; do sleep 1000 & wait; done"))
			pod.Spec.TerminationGracePeriodSeconds = new(int64(3))
			incident.RunTrainers(t, n, pod, job)
			require.NoError(t, n.Delete(t.Context(), pod))
			assert.NotContains(t, incident.Kinds(incident.Why(t, pod, journal.KindSignal, journal.KindKill, journal.KindExit)), journal.KindHold)
		})
	}
}

// With containerd frozen nothing reads the log, and the job fills its pipe.
func TestAFullLogDelaysNoSignal(t *testing.T) {
	n := suite.Node(t)
	job := incident.Trainer("chatty")
	pod := incident.TrainerPod(string(job), node.Guarded, node.Container("trainer", "sh", "-c",
		"(until [ -e "+job.Path()+".go ]; do sleep 0.1; done; /bin/head -c 2000001 /dev/zero >&2) & exec "+script(job.Command(0))))
	incident.RunTrainers(t, n, pod, job)
	thaw := n.Containerd.FreezeFor(t)
	require.NoError(t, node.WriteFile(job.Path()+".go", ""))
	require.Eventually(t, func() bool { return len(node.Processes("2000001")) > 0 }, node.Timeout(), 10*time.Millisecond)
	time.Sleep(time.Second)
	require.NotEmpty(t, node.Processes("2000001"), "the writer is stuck")

	assert.Contains(t, node.Notify(t, "--reason", "reclaim", "--in", "60s"), "signalled: 1")
	require.NoError(t, job.Wait(t.Context(), "saved"))
	thaw()
}
