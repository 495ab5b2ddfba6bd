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
	usr1 = incident.USR1
	term = incident.TERM

	// longerThanGrace is a save time that exceeds the 2 s grace period of an eviction.
	longerThanGrace = 4 * time.Second
	// forever is a save time that is longer than any test.
	forever = time.Hour
)

func TestDiskEvictionIsHeldUntilTheWorkloadSaves(t *testing.T) {
	n := suite.Node(t)
	stock, err := incident.Eviction(t.Context(), n, node.Stock)
	require.NoError(t, err)
	require.True(t, node.Evicted(stock.Pod))
	require.False(t, stock.Saved, "without gpuguard, the workload is killed before it has saved")
	require.Positive(t, stock.TimeGiven)

	guarded, err := incident.Eviction(t.Context(), n, node.Guarded)
	require.NoError(t, err)
	t.Logf("the workload got %s on stock and %s on gpuguard:\n%s", stock.TimeGiven, guarded.TimeGiven, guarded.Why)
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

// Without the agent, the shim infers the eviction from the node's free space and
// holds SIGKILL. The uploader keeps running until the trainer has saved.
func TestDiskEvictionIsHeldWithTheAgentDown(t *testing.T) {
	n := suite.Node(t)
	n.ClearDiskPressureLater(t)
	n.Agent.KillForTest(t)
	trainer, uploader := incident.Trainer("alone-trainer"), incident.Trainer("alone-uploader")
	pod := incident.TrainerPod("alone", node.Guarded,
		node.Container("uploader", uploader.Command(longerThanGrace)...),
		node.Container("trainer", trainer.Command(longerThanGrace)...))
	pod.Annotations["gpuguard.io/checkpoint-containers"] = "trainer"
	incident.RunTrainers(t, n, pod, trainer, uploader)
	require.NoError(t, n.LeaveFree(incident.PressureShare))
	require.NoError(t, n.WaitEnded(t.Context(), pod))

	require.True(t, trainer.Saved())
	require.Equal(t, []string{term}, uploader.Signals())
	assert.True(t, uploader.TraceLines("signal")[0].Time.After(trainer.TraceLines("saved")[0].Time),
		"the uploader must be stopped after the save")
	assert.True(t, uploader.Saved())
	assert.Contains(t, trainer.TraceLines("notice")[0].Detail, `"cause":"disk-pressure"`)
	report := incident.Why(t, pod, journal.KindExit)
	assert.Equal(t, journal.CauseDiskPressure, report.Cause)
	assert.True(t, report.Inferred)
}

// The memory that is allocatable to pods runs out, but the machine still has free memory.
func TestMemoryEvictionHasAShorterHold(t *testing.T) {
	n := suite.Node(t)
	n.ClearDiskPressureLater(t)
	var sysinfo unix.Sysinfo_t
	require.NoError(t, unix.Sysinfo(&sysinfo))
	const memoryForPods = 400 << 20
	totalMemory := sysinfo.Totalram * uint64(sysinfo.Unit)
	n.ReconfigureKubelet(t, fmt.Sprintf("systemReserved: {memory: '%d'}", totalMemory-memoryForPods))
	trainer := incident.Trainer("hungry")
	container := node.Container("trainer", trainer.Command(longerThanGrace)...)
	pod := incident.TrainerPod(string(trainer), node.Guarded, container)
	// Use two volumes: kubelet limits the size of each, so a single volume cannot cross the eviction threshold.
	for _, path := range []string{"/a", "/b"} {
		node.Mount(pod, path, corev1.VolumeSource{
			EmptyDir: &corev1.EmptyDirVolumeSource{Medium: corev1.StorageMediumMemory},
		})
	}
	incident.RunTrainers(t, n, pod, trainer)
	node.Must(t, node.In(pod, "trainer"), "sh", "-c", "fallocate -l 160M /a/fill && fallocate -l 160M /b/fill")

	report := incident.Why(t, pod, journal.KindHold, journal.KindExit, journal.KindCause)
	assert.True(t, trainer.Saved())
	assert.Equal(t, journal.CauseMemoryPressure, report.Cause)
	assert.Contains(t, report.Timeline[0].Message, "free of the memory for pods")
	why := node.Must(t, node.Run, "gpuguard", "why", pod.Name)
	assert.Regexp(t, `evicted: the node ran low on memory; .* the pod was using 3\d\d(\.\d+)? MB of memory`, why)
	warning, _ := notice.Store(paths.Notices).Get("memory")
	assert.Contains(t, warning.Reason, "memory.available<100Mi")
	hold := report.Timeline[slices.Index(incident.Kinds(report), journal.KindHold)]
	assert.InDelta(t, 15, hold.GivenSeconds, 0.1)
}

// podWithEmptyDirLimit returns a pod with a 1 MiB emptyDir. Kubelet evicts the
// pod after exceedEmptyDirLimit has been called.
func podWithEmptyDirLimit(trainer incident.Trainer, saveTime time.Duration) *corev1.Pod {
	pod := incident.TrainerPod(string(trainer), node.Guarded, node.Container("trainer", trainer.Command(saveTime)...))
	node.Mount(pod, "/scratch", corev1.VolumeSource{
		EmptyDir: &corev1.EmptyDirVolumeSource{SizeLimit: new(resource.MustParse("1Mi"))},
	})
	return pod
}

func exceedEmptyDirLimit(t *testing.T, pod *corev1.Pod) {
	t.Helper()
	node.Must(t, node.In(pod, "trainer"), "dd", "if=/dev/zero", "of=/scratch/fill", "bs=1M", "count=2")
}

// The shim needs the agent to distinguish a storage limit eviction from a forced deletion.
func TestStorageLimitEvictionIsHeldUpToMaxHold(t *testing.T) {
	n := suite.Node(t)
	node.Configure(t, "[checkpoint]\nmax_hold = 10")
	quick, stuck := incident.Trainer("limit-quick"), incident.Trainer("limit-stuck")
	quickPod, stuckPod := podWithEmptyDirLimit(quick, longerThanGrace), podWithEmptyDirLimit(stuck, forever)
	incident.RunTrainers(t, n, quickPod, quick)
	incident.RunTrainers(t, n, stuckPod, stuck)
	exceedEmptyDirLimit(t, quickPod)
	exceedEmptyDirLimit(t, stuckPod)

	report := incident.Why(t, quickPod, journal.KindHold, journal.KindExit, journal.KindCause)
	assert.Equal(t, journal.CauseStorageLimit, report.Cause)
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
	why := node.Must(t, node.Run, "gpuguard", "why", pod.Name)
	assert.Contains(t, why, "ending the hold early: the disk is about to fill")
}
