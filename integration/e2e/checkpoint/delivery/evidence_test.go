package delivery

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/gpuguard/gpuguard/integration/fencetest"
	"github.com/gpuguard/gpuguard/integration/incident"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/journal"
)

// shellTrainer returns a script that takes a second to save when it gets the signal, and then exits.
func shellTrainer(trainer incident.Trainer, signal string) string {
	return "trap 'sleep 1; echo 0 saved >>" + trainer.Path() + "; exit 0' " + signal +
		"; echo 0 ready >>" + trainer.Path() + "; sleep 1000 & wait"
}

func TestAnUnknownLauncherIsPassedOver(t *testing.T) {
	t.Parallel()
	n := suite.Node(t)
	trainer := incident.Trainer("under-launcher")
	container := node.Container("trainer", "workload", "launch", "-name", "executor", "sh -c \""+shellTrainer(trainer, "USR1")+"\"")
	pod := incident.TrainerPod(string(trainer), node.Guarded, container)
	incident.RunTrainers(t, n, pod, trainer)

	plan := node.Must(t, node.Run, "gpuguard", "checkpoint", "default/"+pod.Name, "--dry-run")
	assert.Regexp(t, `"sh" +PID \d+ +signalled: +it catches the signal`, plan)
	assert.Regexp(t, `"executor" +PID \d+ +passed over: .* so it is a launcher`, plan)
	assert.False(t, trainer.Saved(), "a dry run sends no signal")

	require.NoError(t, n.Delete(t.Context(), pod))
	assert.True(t, trainer.Saved())
}

func TestSignalReachesAStepThatWasStartedByAnExec(t *testing.T) {
	t.Parallel()
	n := suite.Node(t)
	trainer := incident.Trainer("exec-step")
	keeper := node.Container("job", "sh", "-c", "trap 'exit 0' TERM; sleep 1000 & wait")
	pod := incident.TrainerPod(string(trainer), node.Guarded, keeper)
	pod.Annotations["gpuguard.io/checkpoint-signal"] = "SIGTERM"
	incident.RunTrainers(t, n, pod)
	go func() { _, _ = node.In(pod, "job")(t.Context(), "sh", "-c", shellTrainer(trainer, "TERM")) }()
	require.NoError(t, trainer.Wait(t.Context(), "ready"))

	require.NoError(t, n.Delete(t.Context(), pod))
	assert.True(t, trainer.Saved())
	assert.NotContains(t, incident.Kinds(incident.Why(t, pod, journal.KindExit)), journal.KindTimeout)
}

func TestAProxyDoesNotUseUpTheGraceOfAPodWithGPUs(t *testing.T) {
	t.Parallel()
	n := suite.Node(t)
	trainer := incident.Trainer("beside-proxy")
	proxy := node.Container("proxy", "sh", "-c", "trap : USR1; trap 'exit 0' TERM; while :; do sleep 0.1; done")
	pod := incident.TrainerPod(string(trainer), node.Guarded,
		proxy, node.WithGPUs(node.Container("trainer", "sh", "-c", shellTrainer(trainer, "USR1")), 1))
	pod.Spec.TerminationGracePeriodSeconds = new(int64(20))
	incident.RunTrainers(t, n, pod, trainer)

	require.NoError(t, n.Delete(t.Context(), pod))
	assert.True(t, trainer.Saved())
	assert.NotContains(t, incident.Kinds(incident.Why(t, pod, journal.KindExit)), journal.KindTimeout)
}

// The runner removes its job's container when it is stopped. The proxy must outlive the runner, as it does on stock.
func TestASaverInANativeSidecarIsSignalledBeforeTheRunnerStops(t *testing.T) {
	n := suite.Node(t)
	image, err := n.DockerImage()
	require.NoError(t, err)
	trainer, proxy := incident.Trainer("in-sidecar"), incident.Trainer("sidecar-proxy")
	daemon := node.Privileged(node.Container("docker", incident.Dockerd...))
	runner := node.Container("runner", "sh", "-c", "trap 'docker rm --force job; exit 0' TERM; sleep 1000 & wait")
	daemon.Image, runner.Image = image, image

	pod := node.Pod(string(trainer), node.Guarded, runner)
	pod.Spec.InitContainers = []corev1.Container{node.Container("proxy", proxy.Command(0)...), daemon}
	for i := range pod.Spec.InitContainers {
		pod.Spec.InitContainers[i].RestartPolicy = new(corev1.ContainerRestartPolicyAlways)
	}
	pod.Spec.TerminationGracePeriodSeconds = new(int64(60))
	pod.Annotations["gpuguard.io/checkpoint-signal"] = "SIGTERM"
	pod.Annotations["gpuguard.io/checkpoint-target"] = "name:workload"
	node.Mount(pod, "/run", corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}})
	node.Mount(pod, incident.TraceDir, corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: incident.TraceDir}})
	incident.RunTrainers(t, n, pod, proxy)
	dockerRun := fencetest.Docker(t, node.In(pod, "runner"))
	inJobContainer := dockerRun("--detach", "--name=job", "--volume="+incident.TraceDir+":"+incident.TraceDir)
	node.Must(t, inJobContainer, trainer.Command(2*time.Second)...)
	require.NoError(t, trainer.Wait(t.Context(), "ready"))

	require.NoError(t, n.Delete(t.Context(), pod))
	require.True(t, trainer.Saved())
	assert.True(t, proxy.TraceLines("signal")[0].Time.After(trainer.TraceLines("saved")[0].Time))
}

func TestRehearsalSignalsOnlyItsPod(t *testing.T) {
	t.Parallel()
	n := suite.Node(t)
	trainer, bystander := incident.Trainer("rehearsed"), incident.Trainer("not-rehearsed")
	pod := incident.TrainerPod(string(trainer), node.Guarded, node.Container("trainer", trainer.Command(0, "-stay", "-answer", "ok")...))
	otherPod := incident.TrainerPod(string(bystander), node.Guarded, node.Container("trainer", bystander.Command(0)...))
	otherPod.Annotations = nil
	incident.RunTrainers(t, n, pod, trainer)
	incident.RunTrainers(t, n, otherPod, bystander)

	for range 2 {
		assert.Contains(t, node.Must(t, node.Run, "gpuguard", "checkpoint", pod.Name), "the job said that it had saved")
	}
	assert.Equal(t, []string{incident.USR1, incident.USR1}, trainer.Signals())
	assert.Contains(t, trainer.TraceLines("notice")[0].Detail, `"source":"rehearsal"`)

	_, err := node.Run(t.Context(), "gpuguard", "checkpoint", otherPod.Name)
	require.ErrorContains(t, err, "no running container has opted in")
	_, err = node.Run(t.Context(), "gpuguard", "checkpoint", "default/absent")
	require.ErrorContains(t, err, `no container of "default/absent" is running`)
	assert.Empty(t, bystander.Signals())
}
