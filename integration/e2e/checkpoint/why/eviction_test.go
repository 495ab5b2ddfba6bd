package why

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/gpuguard/gpuguard/integration/incident"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/internal/workload"
)

// runnerPod returns a CI runner pod without annotations. The runner starts step
// when /tmp/go exists, and exits at once on SIGTERM.
func runnerPod(name string, runtime node.Runtime, step string) *corev1.Pod {
	script := "trap 'echo Operation cancelled by user; exit 1' TERM; " +
		"until [ -e /tmp/go ]; do sleep 0.1; done; " + step + " & sleep 1000 & wait"
	pod := node.Pod(name, runtime, node.Container("runner", "sh", "-c", script))
	pod.Spec.TerminationGracePeriodSeconds = new(int64(30))
	return pod
}

// runUntilEvicted runs a pod from runnerPod until kubelet evicts it. It returns
// the log as a client that was following the log would have received it.
func runUntilEvicted(t *testing.T, n *node.Node, pod *corev1.Pod) string {
	t.Helper()
	n.RunPods(t, pod)
	readLog := node.FollowLog(t, pod, "runner")
	node.Must(t, node.In(pod, "runner"), "touch", "/tmp/go")
	require.NoError(t, n.WaitEnded(t.Context(), pod))
	require.True(t, node.Evicted(pod))
	return readLog()
}

// A CI step such as "pip install" fills the disk.
func TestWhyExplainsADiskEvictionCausedByThePod(t *testing.T) {
	n := suite.Node(t)
	n.ClearDiskPressureLater(t)
	const install = "mkdir /site-packages; for i in $(seq 200); do fallocate -l 1000000 /site-packages/$i; done"
	require.NoError(t, n.LeaveFree(0.3))
	stockPod := runnerPod("ci-stock", node.Stock, install)
	stockLog := runUntilEvicted(t, n, stockPod)
	require.Regexp(t, `^\S+ stdout F Operation cancelled by user\n$`, stockLog,
		"without gpuguard, the log does not mention the eviction")

	// The Node's DiskPressure condition lags behind kubelet's internal state.
	// Restarting kubelet clears that state.
	require.NoError(t, n.Delete(t.Context(), stockPod))
	require.NoError(t, n.ClearDiskPressure(t.Context()))
	require.NoError(t, n.StartKubelet(t.Context(), node.Guarded))
	require.NoError(t, n.LeaveFree(0.3))

	pod := runnerPod("ci", node.Guarded, install)
	log := runUntilEvicted(t, n, pod)
	incident.Why(t, pod, journal.KindExplained, journal.KindCause)
	require.NoError(t, n.Delete(t.Context(), pod))
	event, err := n.WaitEvent(t.Context(), pod, "the pod had written")
	require.NoError(t, err)
	why := node.Must(t, node.Run, "gpuguard", "why", "default/ci")
	t.Logf("the log:\n%s\nwhy:\n%s", log, why)
	for _, text := range []string{log, event, why} {
		assert.Regexp(t, `: evicted: the node ran low on disk|  evicted: the node ran low on disk`, text)
		assert.Regexp(t, `kubelet evicts below 147.3 MB \(imagefs.available<15%\); `+
			`the pod had written (1[4-9]\d|20\d)(\.\d+)? MB`, text)
	}
}

func TestWhyReportsAStorageLimit(t *testing.T) {
	n := suite.Node(t)
	pod := runnerPod("limited", node.Guarded, "fallocate -l 5000000 /cache")
	pod.Spec.Containers[0].Resources.Limits = corev1.ResourceList{
		corev1.ResourceEphemeralStorage: resource.MustParse("1Mi"),
	}
	log := runUntilEvicted(t, n, pod)
	assert.Regexp(t, `evicted: the pod went over its ephemeral-storage limit; `+
		`container runner has an ephemeral-storage limit of 1Mi, and has written 5\.\d+ MB`, log)
	assert.Equal(t, journal.CauseStorageLimit, incident.Why(t, pod, journal.KindCause).Cause)
}

// The container exits with 0, so kubelet reports the pod as succeeded, with no reason.
func TestWhyNamesTheLimitThatKubernetesDoesNotReport(t *testing.T) {
	n := suite.Node(t)
	container := node.Container("main", "sh", "-c", "trap 'exit 0' TERM; fallocate -l 2000000 /small/file; sleep 1000 & wait")
	pod := node.Pod("quiet-eviction", node.Guarded, container)
	for _, volume := range [][2]string{{"/large", "1Gi"}, {"/small", "1Mi"}} {
		emptyDir := &corev1.EmptyDirVolumeSource{SizeLimit: new(resource.MustParse(volume[1]))}
		node.Mount(pod, volume[0], corev1.VolumeSource{EmptyDir: emptyDir})
	}
	n.Submit(t, pod)
	require.NoError(t, n.WaitEnded(t.Context(), pod))

	assert.Equal(t, journal.CauseStorageLimit, incident.Why(t, pod, journal.KindExplained, journal.KindExit).Cause)
	why := node.Must(t, node.Run, "gpuguard", "why", pod.Name)
	assert.Contains(t, why, "volume volume-1 has a size limit of 1Mi, and holds 2")
	assert.NotContains(t, why, "1Gi")
}

func TestWhyReportsInodePressure(t *testing.T) {
	n := suite.Node(t)
	n.ClearDiskPressureLater(t)
	pod := node.Pod("inodes", node.Guarded, node.Container("main"))
	n.RunPods(t, pod)
	const dir = "/var/lib/disk/many"
	usage, err := n.Disk()
	require.NoError(t, err)
	require.NoError(t, os.Mkdir(dir, 0o700))
	defer os.RemoveAll(dir)
	// Leave 2% of the inodes free.
	for i := range usage.InodesFree - usage.Inodes/50 {
		require.NoError(t, os.WriteFile(fmt.Sprint(dir, "/", i), nil, 0o600))
	}
	report := incident.Why(t, pod, journal.KindExplained, journal.KindCause)
	assert.Equal(t, journal.CauseDiskPressure, report.Cause)
	assert.Equal(t, journal.DetailInodes, report.Detail)
}

func TestJournalLosesNoEntryOnAFullDisk(t *testing.T) {
	n := suite.Node(t)
	n.ClearDiskPressureLater(t)
	require.NoError(t, n.LeaveFree(0.002))
	filler, err := os.Create("/var/lib/disk/filler")
	require.NoError(t, err)
	defer os.Remove(filler.Name())
	defer filler.Close()
	fillDisk := func() {
		for {
			if _, err := filler.Write(make([]byte, 4096)); err != nil {
				return
			}
		}
	}
	// Together, the entries need more space than is left in the last block of the journal file.
	for range 20 {
		fillDisk()
		entry := journal.Entry{
			Pod:     workload.Pod{Namespace: "default", Name: "full"},
			Message: strings.Repeat("x", 2000),
		}
		require.NoError(t, journal.Journal(paths.Journal).Append(entry))
	}
	report, err := incident.WaitReport(t.Context(), "full")
	require.NoError(t, err)
	assert.Len(t, report.Timeline, 20)
}
