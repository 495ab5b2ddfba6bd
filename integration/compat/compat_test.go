//go:build slow

// Package compat tests the same build of the shim, the gate and the agent with different releases of containerd.
// GPUGUARD_CONTAINERD names the release. If it is empty, the current release is used.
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

func TestContainerdIsTheRequestedRelease(t *testing.T) {
	reply, err := suite.Node(t).Runtime.Version(t.Context(), &cri.VersionRequest{})
	require.NoError(t, err)
	t.Log("containerd", reply.GetRuntimeVersion())
	assert.Contains(t, reply.GetRuntimeVersion(), strings.TrimPrefix(node.OlderContainerd(), "v"))
}

// testPodsSurviveRestart checks that pods keep running while restart restarts containerd. Afterwards the
// trainer's pod must still be fenced, accept a new container, and save its checkpoint when it is deleted.
// That pod is named after the calling test.
func testPodsSurviveRestart(t *testing.T, n *node.Node, restart func(context.Context) error) {
	t.Helper()
	name := strings.ToLower(t.Name())
	trainer := incident.Trainer(name)
	container := node.Privileged(node.WithGPUs(node.Container("main", trainer.Command(time.Second)...), 1))
	trainerPod := incident.TrainerPod(name, node.Guarded, container)
	// Keep the grace period short, because the debug container that is added below ignores its stop signal.
	trainerPod.Spec.TerminationGracePeriodSeconds = new(int64(5))
	const waitForFile = "until [ -e /tmp/go ]; do sleep 0.2; done; echo after; exit 5"
	byTypePod := node.Pod("by-type", node.GuardedByType, node.Container("main", "sh", "-c", waitForFile))
	incident.RunTrainers(t, n, trainerPod, trainer)
	n.RunPods(t, byTypePod)

	shims := node.Processes(node.ShimPath())
	require.Len(t, shims, 2)
	allocated, err := incident.Allocated(t.Context(), node.In(trainerPod, "main"))
	require.NoError(t, err)
	require.Len(t, allocated, 1)

	require.NoError(t, restart(t.Context()))
	assert.Equal(t, shims, node.Processes(node.ShimPath()))
	require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "kubelet to reconnect", func() error {
		_, err := node.In(trainerPod, "main")(t.Context(), "true")
		return err
	}))

	// The fence covers both the existing container and a container that is added after the restart.
	node.Must(t, node.Run, "kubectl", "debug", trainerPod.Name,
		"--container=late", "--profile=sysadmin", "--image="+node.Image("base"))
	require.NoError(t, n.WaitPod(t.Context(), trainerPod, "run its new container", func() bool {
		statuses := trainerPod.Status.EphemeralContainerStatuses
		return len(statuses) > 0 && statuses[0].State.Running != nil
	}))
	for _, containerName := range []string{"main", "late"} {
		access, err := incident.Probe(t.Context(), node.In(trainerPod, containerName))
		require.NoError(t, err)
		assert.Equal(t, allocated, access.OpenedAfterMknod, containerName)
	}

	// A container's exit code and log still reach kubelet.
	node.Must(t, node.In(byTypePod, "main"), "sh", "-c", "(sleep 1; touch /tmp/go) >/dev/null 2>&1 &")
	require.NoError(t, n.WaitEnded(t.Context(), byTypePod))
	assert.EqualValues(t, 5, byTypePod.Status.ContainerStatuses[0].State.Terminated.ExitCode)
	assert.Equal(t, "after\n", node.Must(t, node.Run, "kubectl", "logs", byTypePod.Name))

	require.NoError(t, n.Delete(t.Context(), trainerPod, byTypePod))
	assert.True(t, trainer.Saved())
	assert.Equal(t, journal.CauseDeletion, incident.Why(t, trainerPod, journal.KindExit, journal.KindCause).Cause)
	n.RequireNoLeftovers(t)
}

func TestPodsSurviveACrash(t *testing.T) {
	n := suite.Node(t)
	testPodsSurviveRestart(t, n, func(ctx context.Context) error {
		n.Containerd.Stop(syscall.SIGKILL)
		return n.Containerd.Start(ctx)
	})
}

func TestEvictionWaitsForTheCheckpoint(t *testing.T) {
	n := suite.Node(t)
	n.ClearDiskPressureLater(t)
	trainer := incident.Trainer("evicted")
	container := node.Container("trainer", trainer.Command(5*time.Second)...)
	pod := incident.TrainerPod(string(trainer), node.Guarded, container)
	incident.RunTrainers(t, n, pod, trainer)

	require.NoError(t, n.LeaveFree(incident.PressureShare))
	require.NoError(t, n.WaitEnded(t.Context(), pod))

	assert.True(t, trainer.Saved())
	assert.Equal(t, corev1.PodFailed, pod.Status.Phase)
	assert.Equal(t, journal.CauseDiskPressure, incident.Why(t, pod, journal.KindHold, journal.KindExit).Cause)
}

func TestNotifyMakesAWorkloadSave(t *testing.T) {
	n := suite.Node(t)
	trainer := incident.Trainer("warned")
	pod := incident.TrainerPod(string(trainer), node.Guarded, node.Container("trainer", trainer.Command(0)...))
	incident.RunTrainers(t, n, pod, trainer)

	node.Must(t, node.Run, "gpuguard", "notify", "--reason=maintenance", "--in=60s")
	defer node.Must(t, node.Run, "gpuguard", "notify", "--cancel")
	require.NoError(t, n.WaitEnded(t.Context(), pod))

	assert.True(t, trainer.Saved())
	assert.EqualValues(t, 143, pod.Status.ContainerStatuses[0].State.Terminated.ExitCode)
}

func TestGateReservesSpaceAndRemovesUnusedImages(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	firstLayer := g.Push(t, "first")
	g.Push(t, "second")
	g.LeaveSpaceForPulls(t, gatetest.SpaceForOneImage)
	g.RequireAboveThreshold(t)

	// While the first pull holds its reservation, the second pull does not fit.
	stall := g.Stall(firstLayer)
	firstPull := g.StartPull(t, "first")
	stall.AwaitHalf(t)
	require.ErrorContains(t, g.Pull(t.Context(), "second"), gatetest.Refused)
	stall.Resume()
	require.NoError(t, firstPull.Wait())
	assert.Empty(t, g.Status(t).Pulls)

	// Once recent images are no longer protected, the gate removes the first image to fit the second.
	node.Configure(t, "reserve.keep_recent = 0")
	require.NoError(t, g.Pull(t.Context(), "second"))
	assert.Equal(t, []string{"second"}, g.PresentImages(t, "first", "second"))
}

func TestKilledShimLeaksNothing(t *testing.T) {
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

// This test must be the last, because containerd's database cannot be downgraded after the upgrade.
func TestPodsSurviveAnUpgrade(t *testing.T) {
	n := suite.Node(t)
	testPodsSurviveRestart(t, n, n.UpgradeContainerd)
}
