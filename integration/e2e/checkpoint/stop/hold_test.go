package stop

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuguard/gpuguard/integration/incident"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/journal"
)

func TestAFailedProbeWithAShortGraceIsNotHeld(t *testing.T) {
	n := suite.Node(t)
	trainer := incident.Trainer("hung")
	pod := podWithEmptyDirLimit(trainer, forever)
	// Kubelet uses the probe's grace period only if it is going to restart the container.
	pod.Spec.RestartPolicy = corev1.RestartPolicyOnFailure
	pod.Spec.Containers[0].LivenessProbe = &corev1.Probe{
		ProbeHandler:                  corev1.ProbeHandler{Exec: &corev1.ExecAction{Command: []string{"false"}}},
		InitialDelaySeconds:           2,
		PeriodSeconds:                 1,
		FailureThreshold:              1,
		TerminationGracePeriodSeconds: new(int64(2)),
	}
	incident.RunTrainers(t, n, pod, trainer)
	assert.NotContains(t, incident.Kinds(incident.Why(t, pod, journal.KindKill, journal.KindExit)), journal.KindHold)
	require.NoError(t, n.API.Pods(pod.Namespace).Delete(t.Context(), pod.Name, *metav1.NewDeleteOptions(1)))
}

// The held pod has most of the memory, and the neighbour needs that memory within seconds.
func TestHoldEndsBeforeANeighbourRunsOutOfMemory(t *testing.T) {
	n := suite.Node(t)
	n.ClearDiskPressureLater(t)
	var sysinfo unix.Sysinfo_t
	require.NoError(t, unix.Sysinfo(&sysinfo))
	const memoryForPods = 400 << 20
	n.ReconfigureKubelet(t, fmt.Sprintf("systemReserved: {memory: '%d'}", sysinfo.Totalram*uint64(sysinfo.Unit)-memoryForPods))
	inMemory := corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{Medium: corev1.StorageMediumMemory}}

	neighbour := node.Pod("growing", node.Guarded, node.Container("main"))
	node.Mount(neighbour, "/a", inMemory)
	n.RunPods(t, neighbour)
	trainer := incident.Trainer("slow-and-large")
	pod := incident.TrainerPod(string(trainer), node.Guarded, node.Container("trainer", trainer.Command(forever)...))
	node.Mount(pod, "/a", inMemory)
	node.Mount(pod, "/b", inMemory)
	incident.RunTrainers(t, n, pod, trainer)
	node.Must(t, node.In(pod, "trainer"), "sh", "-c", "fallocate -l 155M /a/fill && fallocate -l 155M /b/fill")
	incident.Why(t, pod, journal.KindHold)

	node.Must(t, node.In(neighbour, "main"), "sh", "-c", "for i in $(seq 20); do fallocate -l 2M /a/$i; sleep 0.1; done")
	incident.Why(t, pod, journal.KindKill)
	assert.Contains(t, node.Must(t, node.Run, "gpuguard", "why", pod.Name), "ending the hold early: the memory is about to run out")
}

func TestHoldEndsWhenAnotherWriterWouldFillTheDisk(t *testing.T) {
	n := suite.Node(t)
	n.ClearDiskPressureLater(t)
	trainer := incident.Trainer("beside-writer")
	pod := incident.TrainerPod(string(trainer), node.Guarded, node.Container("trainer", trainer.Command(forever)...))
	incident.RunTrainers(t, n, pod, trainer)
	require.NoError(t, n.LeaveFree(incident.PressureShare))
	incident.Why(t, pod, journal.KindHold)

	// The writer takes only a fifth of what is free, so only its speed can end the hold.
	for step := range 20 {
		require.NoError(t, n.LeaveFree(incident.PressureShare*(1-float64(step+1)/100)))
		time.Sleep(200 * time.Millisecond)
	}
	incident.Why(t, pod, journal.KindKill)
	assert.Contains(t, node.Must(t, node.Run, "gpuguard", "why", pod.Name), "ending the hold early: the disk is about to fill")
}
