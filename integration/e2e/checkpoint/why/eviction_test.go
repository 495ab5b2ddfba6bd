package why

import (
	"errors"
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

// runner is a CI job with no annotation, which ends at once when it is stopped.
func runnerPod(name string, runtime node.Runtime, step string) *corev1.Pod {
	pod := node.Pod(name, runtime, node.Container("runner", "sh", "-c",
		"trap 'echo Operation cancelled by user; exit 1' TERM; until [ -e /tmp/go ]; do sleep 0.1; done; "+step+" & sleep 1000 & wait"))
	pod.Spec.TerminationGracePeriodSeconds = new(int64(30))
	return pod
}

// runToItsEnd returns the pod's log, as one who followed it would have it.
func runUntilEvicted(t *testing.T, n *node.Node, pod *corev1.Pod) string {
	t.Helper()
	n.RunPods(t, pod)
	log := node.FollowLog(t, pod, "runner")
	node.Must(t, node.In(pod, "runner"), "touch", "/tmp/go")
	require.NoError(t, n.WaitEnded(t.Context(), pod))
	require.True(t, node.Evicted(pod))
	return log()
}

func TestWhyExplainsADiskEvictionCausedByThePod(t *testing.T) {
	n := suite.Node(t)
	n.ClearDiskPressureLater(t)
	const install = "mkdir /site-packages; for i in $(seq 200); do fallocate -l 1000000 /site-packages/$i; done"
	require.NoError(t, n.LeaveFree(0.3))
	stockPod := runnerPod("ci-stock", node.Stock, install)
	stock := runUntilEvicted(t, n, stockPod)
	require.Regexp(t, `^\S+ stdout F Operation cancelled by user\n$`, stock, "the fault, on the stock runtime")

	// The Node's condition lags behind kubelet's own idea of pressure, which a restart ends.
	require.NoError(t, errors.Join(n.Delete(t.Context(), stockPod), n.ClearDiskPressure(t.Context()), n.StartKubelet(t.Context(), node.Guarded), n.LeaveFree(0.3)))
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
		assert.Regexp(t, `kubelet evicts below 147.3 MB \(imagefs.available<15%\); the pod had written (1[4-9]\d|20\d)(\.\d+)? MB`, text)
	}
}

func TestWhyReportsAStorageLimit(t *testing.T) {
	n := suite.Node(t)
	pod := runnerPod("limited", node.Guarded, "fallocate -l 5000000 /cache")
	pod.Spec.Containers[0].Resources.Limits = corev1.ResourceList{corev1.ResourceEphemeralStorage: resource.MustParse("1Mi")}
	assert.Regexp(t, `as on an eviction; container runner has an ephemeral-storage limit of 1Mi; the pod had written 5\.\d+ MB`, runUntilEvicted(t, n, pod))
	assert.Equal(t, journal.CauseStorageLimit, incident.Why(t, pod, journal.KindCause).Cause)
}

func TestWhyReportsInodePressure(t *testing.T) {
	n := suite.Node(t)
	n.ClearDiskPressureLater(t)
	pod := node.Pod("inodes", node.Guarded, node.Container("main"))
	n.RunPods(t, pod)
	const dir = "/var/lib/disk/many"
	usage, err := n.Disk()
	require.NoError(t, errors.Join(err, os.Mkdir(dir, 0o700)))
	defer os.RemoveAll(dir)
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
	fill := func() {
		for err := error(nil); err == nil; {
			_, err = filler.Write(make([]byte, 4096))
		}
	}
	// Together they take more than the rest of the file's last block.
	for range 20 {
		fill()
		require.NoError(t, journal.Journal(paths.Journal).Append(journal.Entry{Pod: workload.Pod{Namespace: "default", Name: "full"}, Message: strings.Repeat("x", 2000)}))
	}
	report, err := incident.WaitReport(t.Context(), "full")
	require.NoError(t, err)
	assert.Len(t, report.Timeline, 20)
}
