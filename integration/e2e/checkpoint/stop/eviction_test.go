package stop

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/gpuguard/gpuguard/hooks/notice"
	"github.com/gpuguard/gpuguard/integration/incident"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/paths"
)

const (
	usr1, term = incident.USR1, incident.TERM
	// pastGrace is a save that an eviction's 2 s cut short.
	longerThanGrace = 4 * time.Second
	// forever is a save that no test waits for.
	forever = time.Hour
)

func TestDiskEvictionIsHeldUntilTheWorkloadSaves(t *testing.T) {
	n := suite.Node(t)
	stock, err := incident.Eviction(t.Context(), n, node.Stock)
	require.NoError(t, err)
	require.True(t, node.Evicted(stock.Pod))
	require.False(t, stock.Saved, "the fault, on the stock runtime")
	require.Positive(t, stock.TimeGiven)

	guarded, err := incident.Eviction(t.Context(), n, node.Guarded)
	require.NoError(t, err)
	t.Logf("the job got %s on stock and %s on gpuguard:\n%s", stock.TimeGiven, guarded.TimeGiven, guarded.Why)
	assert.True(t, node.Evicted(guarded.Pod))
	assert.True(t, guarded.Saved)
	assert.Equal(t, corev1.PodFailed, guarded.Pod.Status.Phase)
	for _, text := range []string{
		"default/train-gpuguard: the node ran low on disk\n",
		"2 s of grace (the pod asks for 120 s)",
		"imagefs.available<15%",
		`sent SIGUSR1 to "workload"`,
		"holding SIGKILL",
		"reported as 143",
		"The node was low on resource: ephemeral-storage",
	} {
		assert.Contains(t, guarded.Why, text)
	}
	for _, text := range []string{"the node ran low on disk", "sent SIGUSR1", "holding SIGKILL"} {
		_, err := n.WaitEvent(t.Context(), guarded.Pod, text)
		assert.NoError(t, err)
	}
}

// The node's own evidence is enough for the hold, and the uploader outlives the save.
func TestDiskEvictionIsHeldWithTheAgentDown(t *testing.T) {
	n := suite.Node(t)
	n.ClearDiskPressureLater(t)
	n.Agent.KillFor(t)
	trainer, uploader := incident.Trainer("alone-trainer"), incident.Trainer("alone-uploader")
	pod := incident.TrainerPod("alone", node.Guarded,
		node.Container("uploader", uploader.Command(longerThanGrace)...), node.Container("trainer", trainer.Command(longerThanGrace)...))
	pod.Annotations["gpuguard.io/checkpoint-containers"] = "trainer"
	incident.RunTrainers(t, n, pod, trainer, uploader)
	require.NoError(t, n.LeaveFree(incident.PressureShare))
	require.NoError(t, n.WaitEnded(t.Context(), pod))

	require.True(t, trainer.Saved())
	require.Equal(t, []string{term}, uploader.Signals())
	assert.True(t, uploader.Marks("signal")[0].Time.After(trainer.Marks("saved")[0].Time), "the uploader is stopped after the save")
	assert.True(t, uploader.Saved())
	assert.Contains(t, trainer.Marks("notice")[0].Detail, `"cause":"disk-pressure"`)
	report := incident.Why(t, pod, journal.KindExit)
	assert.Equal(t, journal.CauseDiskPressure, report.Cause)
	assert.True(t, report.Inferred)
}

// The pods' share of the memory runs out, and the machine's does not.
func TestMemoryEvictionHasAShorterHold(t *testing.T) {
	n := suite.Node(t)
	n.ClearDiskPressureLater(t)
	var machine unix.Sysinfo_t
	require.NoError(t, unix.Sysinfo(&machine))
	n.ReconfigureKubelet(t, fmt.Sprintf("systemReserved: {memory: '%d'}", machine.Totalram*uint64(machine.Unit)-400<<20))
	trainer := incident.Trainer("hungry")
	pod := incident.TrainerPod(string(trainer), node.Guarded, node.Container("trainer", trainer.Command(longerThanGrace)...))
	// Kubelet makes no one volume large enough to cross its threshold.
	for _, path := range []string{"/a", "/b"} {
		node.Mount(pod, path, corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{Medium: corev1.StorageMediumMemory}})
	}
	incident.RunTrainers(t, n, pod, trainer)
	node.Must(t, node.In(pod, "trainer"), "sh", "-c", "fallocate -l 160M /a/fill && fallocate -l 160M /b/fill")

	report := incident.Why(t, pod, journal.KindHold, journal.KindExit, journal.KindCause)
	assert.True(t, trainer.Saved())
	assert.Equal(t, journal.CauseMemoryPressure, report.Cause)
	assert.Contains(t, report.Timeline[0].Message, "free of the memory for pods")
	assert.Regexp(t, `evicted: the node ran low on memory; .* the pod was using 3\d\d(\.\d+)? MB of memory`, node.Must(t, node.Run, "gpuguard", "why", pod.Name))
	warning, _ := notice.Store(paths.Notices).Get("memory")
	assert.Contains(t, warning.Reason, "memory.available<100Mi")
	assert.InDelta(t, 15, report.Timeline[slices.Index(incident.Kinds(report), journal.KindHold)].GivenSeconds, 0.1)
}

// overLimit returns a pod that kubelet evicts once its emptyDir is written to.
func podWithEmptyDirLimit(trainer incident.Trainer, save time.Duration) *corev1.Pod {
	pod := incident.TrainerPod(string(trainer), node.Guarded, node.Container("trainer", trainer.Command(save)...))
	node.Mount(pod, "/scratch", corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{SizeLimit: new(resource.MustParse("1Mi"))}})
	return pod
}

func exceedEmptyDirLimit(t *testing.T, pod *corev1.Pod) {
	t.Helper()
	node.Must(t, node.In(pod, "trainer"), "dd", "if=/dev/zero", "of=/scratch/fill", "bs=1M", "count=2")
}

// Only the agent can tell these from a forced deletion.
func TestStorageLimitEvictionIsHeldUpToMaxHold(t *testing.T) {
	n := suite.Node(t)
	node.Configure(t, "[checkpoint]\nmax_hold = 10")
	quick, stuck := incident.Trainer("limit-quick"), incident.Trainer("limit-stuck")
	quickPod, stuckPod := podWithEmptyDirLimit(quick, longerThanGrace), podWithEmptyDirLimit(stuck, forever)
	incident.RunTrainers(t, n, quickPod, quick)
	incident.RunTrainers(t, n, stuckPod, stuck)
	exceedEmptyDirLimit(t, quickPod)
	exceedEmptyDirLimit(t, stuckPod)

	assert.Equal(t, journal.CauseStorageLimit, incident.Why(t, quickPod, journal.KindHold, journal.KindExit, journal.KindCause).Cause)
	assert.True(t, quick.Saved())

	incident.Why(t, stuckPod, journal.KindHold, journal.KindTimeout, journal.KindKill, journal.KindExit)
	assert.False(t, stuck.Saved())
	assert.Equal(t, []string{usr1, term}, stuck.Signals())
}

func TestHoldEndsWhenTheDiskIsAboutToFill(t *testing.T) {
	n := suite.Node(t)
	n.ClearDiskPressureLater(t)
	trainer := incident.Trainer("filling")
	pod := podWithEmptyDirLimit(trainer, forever)
	incident.RunTrainers(t, n, pod, trainer)
	exceedEmptyDirLimit(t, pod)
	incident.Why(t, pod, journal.KindHold)
	require.NoError(t, n.LeaveFree(0.005))

	incident.Why(t, pod, journal.KindKill, journal.KindExit)
	require.NoError(t, n.RemoveBallast())
	assert.Contains(t, node.Must(t, node.Run, "gpuguard", "why", pod.Name), "ending the hold early: the disk is about to fill")
}
