//go:build slow

// Package compat runs the one shim, the gate and the agent under the release of
// containerd that GPUGUARD_CONTAINERD names, or else the current one.
package compat

import (
	"context"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuguard/gpuguard/integration/gatetest"
	"github.com/gpuguard/gpuguard/integration/incident"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/journal"
)

var suite node.Suite

func TestMain(m *testing.M) { suite.Run(m, node.Options{Kind: node.Kubernetes}) }

func TestTheDaemonIsTheOneAskedFor(t *testing.T) {
	reply, err := suite.Node(t).Runtime.Version(t.Context(), &cri.VersionRequest{})
	require.NoError(t, err)
	t.Log("containerd", reply.GetRuntimeVersion())
	assert.Contains(t, reply.GetRuntimeVersion(), strings.TrimPrefix(node.OlderContainerd(), "v"))
}

// survivesARestart has pods live through a restart of the daemon, and then be fenced, get a new container and save.
func survivesARestart(t *testing.T, n *node.Node, restart func(context.Context) error) {
	t.Helper()
	name := strings.ToLower(t.Name())
	job := incident.Trainer(name)
	trainer := incident.TrainerPod(name, node.Guarded, node.Privileged(node.WithGPUs(node.Container("main", job.Command(time.Second)...), 1)))
	// The debug container ignores its stop signal.
	trainer.Spec.TerminationGracePeriodSeconds = new(int64(5))
	byType := node.Pod("by-type", node.GuardedByType, node.Container("main", "sh", "-c", "until [ -e /tmp/go ]; do sleep 0.2; done; echo after; exit 5"))
	incident.RunTrainers(t, n, trainer, job)
	n.RunPods(t, byType)
	shims := node.Processes(node.ShimPath())
	require.Len(t, shims, 2)
	allocated, err := incident.Allocated(t.Context(), node.In(trainer, "main"))
	require.NoError(t, err)
	require.Len(t, allocated, 1)

	require.NoError(t, restart(t.Context()))
	assert.Equal(t, shims, node.Processes(node.ShimPath()))
	require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "kubelet to reconnect", func() error {
		_, err := node.In(trainer, "main")(t.Context(), "true")
		return err
	}))
	node.Must(t, node.Run, "kubectl", "debug", trainer.Name, "--container=late", "--profile=sysadmin", "--image="+node.Image("base"))
	require.NoError(t, n.WaitPod(t.Context(), trainer, "run its new container", func() bool {
		return len(trainer.Status.EphemeralContainerStatuses) > 0 && trainer.Status.EphemeralContainerStatuses[0].State.Running != nil
	}))
	for _, container := range []string{"main", "late"} {
		access, err := incident.Probe(t.Context(), node.In(trainer, container))
		require.NoError(t, err)
		assert.Equal(t, allocated, access.OpenedAfterMknod, container)
	}

	node.Must(t, node.In(byType, "main"), "sh", "-c", "(sleep 1; touch /tmp/go) >/dev/null 2>&1 &")
	require.NoError(t, n.WaitEnded(t.Context(), byType))
	assert.EqualValues(t, 5, byType.Status.ContainerStatuses[0].State.Terminated.ExitCode)
	assert.Equal(t, "after\n", node.Must(t, node.Run, "kubectl", "logs", byType.Name))

	require.NoError(t, n.Delete(t.Context(), trainer, byType))
	assert.True(t, job.Saved())
	assert.Equal(t, journal.CauseDeletion, incident.Why(t, trainer, journal.KindExit, journal.KindCause).Cause)
	n.RequireNoLeftovers(t)
}

func TestPodsSurviveACrash(t *testing.T) {
	n := suite.Node(t)
	survivesARestart(t, n, func(ctx context.Context) error {
		n.Containerd.Stop(syscall.SIGKILL)
		return n.Containerd.Start(ctx)
	})
}

func TestAnEvictionIsHeld(t *testing.T) {
	n := suite.Node(t)
	n.ClearDiskPressureLater(t)
	job := incident.Trainer("evicted")
	pod := incident.TrainerPod(string(job), node.Guarded, node.Container("trainer", job.Command(5*time.Second)...))
	incident.RunTrainers(t, n, pod, job)
	require.NoError(t, n.LeaveFree(incident.PressureShare))
	require.NoError(t, n.WaitEnded(t.Context(), pod))

	assert.True(t, job.Saved())
	assert.Equal(t, corev1.PodFailed, pod.Status.Phase)
	assert.Equal(t, journal.CauseDiskPressure, incident.Why(t, pod, journal.KindHold, journal.KindExit).Cause)
}

func TestANoticeReachesAJob(t *testing.T) {
	n := suite.Node(t)
	job := incident.Trainer("warned")
	pod := incident.TrainerPod(string(job), node.Guarded, node.Container("trainer", job.Command(0)...))
	incident.RunTrainers(t, n, pod, job)
	node.Must(t, node.Run, "gpuguard", "notify", "--reason=maintenance", "--in=60s")
	defer node.Must(t, node.Run, "gpuguard", "notify", "--cancel")
	require.NoError(t, n.WaitEnded(t.Context(), pod))

	assert.True(t, job.Saved())
	assert.EqualValues(t, 143, pod.Status.ContainerStatuses[0].State.Terminated.ExitCode)
}

func TestTheGateReservesAndMakesRoom(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	first := g.Push(t, "first")
	g.Push(t, "second")
	g.LeaveSpaceForPulls(t, gatetest.RoomForOne)
	g.RequireAboveThreshold(t)

	stall := g.Stall(first)
	pulling := g.Begin(t, "first")
	stall.AwaitHalf(t)
	require.ErrorContains(t, g.Pull(t.Context(), "second"), gatetest.Refused)
	stall.Resume()
	require.NoError(t, pulling.Wait())
	assert.Empty(t, g.Status(t).Pulls)

	node.Configure(t, "reserve.keep_recent = 0")
	require.NoError(t, g.Pull(t.Context(), "second"))
	assert.Equal(t, []string{"second"}, g.Has(t, "first", "second"))
}

func TestAKilledShimLeavesNothing(t *testing.T) {
	n := suite.Node(t)
	pod := node.Pod("orphan", node.Guarded, node.Container("main", "workload", "pause", "orphan-marker"))
	n.RunPods(t, pod)
	shims := node.Processes(node.ShimPath())
	require.Len(t, shims, 1)
	require.NoError(t, syscall.Kill(shims[0], syscall.SIGKILL))

	require.NoError(t, n.WaitEnded(t.Context(), pod))
	require.NoError(t, n.Delete(t.Context(), pod))
	assert.Empty(t, node.Processes("orphan-marker"))
	n.RequireNoLeftovers(t)
}

// This one is last, for containerd's database cannot go back.
func TestPodsSurviveAnUpgrade(t *testing.T) {
	n := suite.Node(t)
	survivesARestart(t, n, n.UpgradeContainerd)
}
