package notices

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"github.com/gpuguard/gpuguard/integration/incident"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/eviction"
	"github.com/gpuguard/gpuguard/internal/paths"
)

// waitNodeConfig waits until the node config that the agent publishes passes the test.
func waitNodeConfig(t *testing.T, what string, test func(eviction.NodeConfig) bool) {
	t.Helper()
	require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "the node config to have "+what, func() error {
		if nodeConfig := eviction.LoadNodeConfig(paths.NodeConfig); !test(nodeConfig) {
			return fmt.Errorf("it is %+v", nodeConfig)
		}
		return nil
	}))
}

func TestAgentFollowsKubeletAndRepairsTheNodeConfig(t *testing.T) {
	n := suite.Node(t)
	n.ClearDiskPressureLater(t)
	n.ReconfigureKubelet(t, "evictionMinimumReclaim: {imagefs.available: 10%}")
	waitNodeConfig(t, "the minimum reclaim", eviction.NodeConfig.HasMinimumReclaim)
	require.NoError(t, os.WriteFile(paths.NodeConfig, []byte("{damaged"), 0o600))
	waitNodeConfig(t, "been repaired", eviction.NodeConfig.HasMinimumReclaim)

	reclaiming := func(c eviction.NodeConfig) bool {
		return slices.Contains(c.ReclaimingSignals(), eviction.ImageFSAvailable)
	}
	require.NoError(t, n.LeaveFree(0.12))
	waitNodeConfig(t, "a reclaim", reclaiming)
	require.NoError(t, n.LeaveFree(0.2))
	assert.Contains(t, node.Must(t, node.Run, "gpuguard", "status"), "plus a minimum reclaim of 10%")
	require.NoError(t, n.RemoveBallast())
	waitNodeConfig(t, "no reclaim", func(c eviction.NodeConfig) bool { return !reclaiming(c) })
}

func TestAgentDeliversNoticesWithoutItsJournal(t *testing.T) {
	n := suite.Node(t)
	pod := node.Pod("after-repair", node.Guarded, node.Container("main"))
	n.RunPods(t, pod)
	require.NoError(t, os.Rename(paths.Journal, paths.Journal+".kept"))
	require.NoError(t, os.WriteFile(paths.Journal, nil, 0o600))
	require.NoError(t, n.Agent.Restart(t.Context()))
	node.Notify(t, "--reason", "first", "--in", "2m")
	n.WaitCordon(t, true)

	require.NoError(t, os.Remove(paths.Journal))
	require.NoError(t, unix.Rename(paths.Journal+".kept", paths.Journal))
	node.Notify(t, "--reason", "after the repair", "--in", "2m")
	_, err := n.WaitEvent(t.Context(), pod, "after the repair")
	require.NoError(t, err)
}

func TestNoticeReachesTheWorkloadWhenRunIsFull(t *testing.T) {
	n := suite.Node(t)
	// The trace is in /run too, but its page has been allocated already.
	trainer := incident.Trainer("full-run")
	incident.RunTrainers(t, n, longRunningTrainerPod(trainer), trainer)

	// This is the node's own tmpfs, in the node's mount namespace.
	var before unix.Statfs_t
	require.NoError(t, unix.Statfs("/run", &before))
	resize := func(blocks uint64) {
		require.NoError(t, unix.Mount("", "/run", "", unix.MS_REMOUNT, fmt.Sprintf("nr_blocks=%d", blocks)))
	}
	resize(before.Blocks - before.Bfree + 64)
	defer resize(before.Blocks)
	filler := filepath.Join("/run", "filler")
	defer os.Remove(filler)
	require.ErrorIs(t, os.WriteFile(filler, make([]byte, 1<<20), 0o600), unix.ENOSPC)

	assert.Contains(t, node.Notify(t, "--reason", "no space", "--in", "2m"), "signalled: 1")
	require.NoError(t, trainer.Wait(t.Context(), "notice"))
	assert.Contains(t, trainer.TraceLines("notice")[0].Detail, `"reason":"no space"`)
}

// logind's delay is one hour, and kubelet gives its pods 40 s of that.
func TestKubeletsGracefulShutdownStopsThePod(t *testing.T) {
	n := suite.Node(t)
	logind := n.StartLogind(t, time.Hour)
	n.ReconfigureKubelet(t, "shutdownGracePeriod: 50s", "shutdownGracePeriodCriticalPods: 10s")
	waitNodeConfig(t, "the shutdown period", func(c eviction.NodeConfig) bool { return c.ShutdownGrace.Duration == 40*time.Second })
	worker := incident.NewSpotWorker("graceful", time.Second, false)
	worker.Pod.Spec.Containers[1].Lifecycle = &corev1.Lifecycle{PreStop: &corev1.LifecycleHandler{Sleep: &corev1.SleepAction{Seconds: 4}}}
	incident.RunTrainers(t, n, worker.Pod, worker.Trainer, worker.Uploader)

	start := time.Now()
	require.NoError(t, logind.PowerOff(t.Context()))
	_, err := logind.WaitPowerOff(t.Context())
	require.NoError(t, err)
	require.NoError(t, logind.CancelShutdown(t.Context()))

	assert.True(t, worker.Uploaded())
	assert.True(t, worker.Uploader.TraceLines("signal")[0].Time.After(start.Add(4*time.Second)), "SIGTERM must follow the preStop hook")
	var message struct{ Deadline time.Time }
	told := worker.Trainer.TraceLines("notice")[0]
	require.NoError(t, json.Unmarshal([]byte(told.Detail), &message))
	assert.False(t, message.Deadline.After(told.Time.Add(40*time.Second)), "the job must not be promised more than kubelet gives")
}
