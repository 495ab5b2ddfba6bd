//go:build slow

package kubernetes

import (
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuguard/gpuguard/integration/faults"
	"github.com/gpuguard/gpuguard/integration/gatetest"
	"github.com/gpuguard/gpuguard/integration/incident"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

const (
	faultsPerRound = 4
	// faultWindow is the time in which a round's faults start. It is about as long as the round takes to
	// create its pods, pull its image and stop the old pods.
	faultWindow      = 2 * time.Second
	maxFaultDuration = 3 * time.Second

	gracePeriod = 2 * time.Second
	// stopRetryAllowance is added to a pod's deadline for stopping. After an error, kubelet waits for up to
	// 15 s and then starts the stop again from the beginning.
	stopRetryAllowance = 30 * time.Second
)

// proberPod is a privileged pod that has one GPU and runs a [faults.GPUProber].
// Only the fence keeps it from opening the other GPUs.
type proberPod struct {
	*corev1.Pod
	faults.GPUProber
}

func newProberPod(name, image string) proberPod {
	prober := faults.GPUProber{Trainer: incident.Trainer(name)}
	container := node.Privileged(node.WithGPUs(node.Container("main", prober.Command()...), 1))
	container.Image = node.Image(image)
	pod := incident.TrainerPod(name, node.Guarded, container)
	pod.Spec.TerminationGracePeriodSeconds = new(int64(gracePeriod.Seconds()))
	// With RestartPolicyNever, kubelet leaves a pod Pending forever if the sandbox dies after a container
	// was created but before it was started.
	pod.Spec.RestartPolicy = corev1.RestartPolicyOnFailure
	return proberPod{Pod: pod, GPUProber: prober}
}

// injectFaults injects the faults in parallel, each after a random delay and for a random duration.
// It returns when all the faults have ended.
func injectFaults(ctx context.Context, t *testing.T, random *rand.Rand, chosen []fault) error {
	t.Helper()
	var group errgroup.Group
	for _, f := range chosen {
		delay := time.Duration(random.Int64N(int64(faultWindow)))
		duration := time.Duration(random.Int64N(int64(maxFaultDuration)))
		// Each fault gets its own generator, because a rand.Rand is not safe for concurrent use.
		faultRandom := rand.New(rand.NewPCG(random.Uint64(), 0))
		t.Logf("  at %4d ms, for %4d ms: %s", delay.Milliseconds(), duration.Milliseconds(), f.name)
		group.Go(func() error {
			time.Sleep(delay)
			wait := func() { time.Sleep(duration) }
			if err := f.inject(ctx, faultRandom, wait); err != nil {
				return fmt.Errorf("%s: %w", f.name, err)
			}
			return nil
		})
	}
	return group.Wait()
}

// stopStats summarizes the pods that were stopped.
type stopStats struct {
	// podsRan counts the pods whose prober ran.
	podsRan int
	// longestStop is the longest time that a prober kept running after its round's faults had ended.
	longestStop time.Duration
}

// beginDeletion deletes the pods in the API server, and does not wait for them to stop.
func beginDeletion(t *testing.T, g gatetest.Gate, pods []proberPod) {
	t.Helper()
	for _, pod := range pods {
		require.NoError(t, g.API.Pods(pod.Namespace).Delete(t.Context(), pod.Name, metav1.DeleteOptions{}))
	}
}

// finishDeletion waits until the pods are gone. It checks that each pod opened only its own GPU and stopped in
// time, and adds the pod to stats. The time counts from this call, which must directly follow the round's faults.
func finishDeletion(t *testing.T, g gatetest.Gate, pods []proberPod, stats *stopStats) {
	t.Helper()
	faultsEnded := time.Now()
	for _, pod := range pods {
		require.NoError(t, g.Delete(t.Context(), pod.Pod))
		require.Empty(t, node.Processes(pod.Path()), "the prober of %s still runs after the pod was deleted", pod.Name)
		pod.RequireOpenedOnly(t, pod.Allocated()...)

		heartbeats := pod.TraceLines("alive")
		if len(heartbeats) == 0 {
			continue
		}
		require.NotEmpty(t, pod.Opened(), "%s could not open its own GPU", pod.Name)
		stopTime := heartbeats[len(heartbeats)-1].Time.Sub(faultsEnded)
		require.Less(t, stopTime, gracePeriod+stopRetryAllowance, "%s kept running after its deadline", pod.Name)
		stats.podsRan++
		stats.longestStop = max(stats.longestStop, stopTime)
	}
}

// Each round creates two pods, one of which pulls a new image, and stops the two pods of the previous round.
// Random faults are injected while that happens.
func TestNodeRecoversFromRandomFaults(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	ctx := t.Context()
	random := rand.New(rand.NewPCG(*seed, 0))
	require.NoError(t, incident.MakeTraceDir())
	createOptionalStateFiles(t, g)
	requireNoLeaks := faults.NewLeakCheck(t, g)
	injector := newFaultInjector(g.Node)
	allFaults := injector.faults()

	var oldPods []proberPod
	var stats stopStats
	countByFault := map[string]int{}
	for round := range *rounds {
		t.Log("round", round, time.Now().Format(time.TimeOnly))
		image := fmt.Sprint("image-", round)
		g.PushSized(t, image, 2e6)
		newPods := []proberPod{
			newProberPod(fmt.Sprint("created-", round), "base"),
			newProberPod(fmt.Sprint("pulled-", round), image),
		}
		for _, pod := range newPods {
			require.NoError(t, g.Create(ctx, pod.Pod))
		}

		random.Shuffle(len(allFaults), func(i, j int) { allFaults[i], allFaults[j] = allFaults[j], allFaults[i] })
		chosen := allFaults[:faultsPerRound]
		beginDeletion(t, g, oldPods)
		require.NoError(t, injectFaults(ctx, t, random, chosen))
		finishDeletion(t, g, oldPods, &stats)
		for _, f := range chosen {
			countByFault[f.name]++
		}

		// A fault may make a pod fail, but it must not leave a pod Pending.
		for _, pod := range newPods {
			notPending := func() bool { return pod.Status.Phase != corev1.PodPending }
			require.NoError(t, g.WaitPod(ctx, pod.Pod, "start or fail", notPending))
		}
		oldPods = newPods
		// Clear the gate's record of its starts, as if the rounds were far apart. A gate that crashes this
		// often would detect a crash loop, and then only forward calls to containerd.
		require.NoError(t, os.RemoveAll(paths.GateStarts))
	}
	beginDeletion(t, g, oldPods)
	finishDeletion(t, g, oldPods, &stats)

	t.Logf("%d faults: %v", *rounds*faultsPerRound, countByFault)
	t.Logf("%d of %d pods ran; the slowest stopped %v after its round's faults",
		stats.podsRan, *rounds*2, stats.longestStop.Round(time.Second/10))
	t.Log("truncated files:", slices.Sorted(maps.Keys(injector.truncatedFiles)))
	assert.Greater(t, stats.podsRan, *rounds, "too few pods ran for the test to be meaningful")

	g.Registry.Intercept(nil)
	requireNoLeaks()
	requireAllFeaturesWork(t, g)
}

// createOptionalStateFiles makes gpuguard write the state files that exist only after certain events, so that
// the fault that truncates state files reaches them too.
func createOptionalStateFiles(t *testing.T, g gatetest.Gate) {
	t.Helper()
	node.Configure(t, "checkpoint.max_hold = 5")
	g.UseVerifier(t)
	g.PushSized(t, "verified", 1e6)
	require.NoError(t, gatetest.CtrPull(t.Context(), "verified"))
	node.Must(t, node.Run, "gpuguard", "notify", "--warning", "--reason=a test")
}

// requireAllFeaturesWork checks Fence, Reserve and Checkpoint once each.
func requireAllFeaturesWork(t *testing.T, g gatetest.Gate) {
	t.Helper()
	require.NoError(t, g.ClearDiskPressure(t.Context()))
	hasGPUs := func(report inventory.ScanReport) bool { return len(report.GPUs) > 0 }
	require.NoError(t, node.WaitScan(t.Context(), hasGPUs))

	// Fence: a privileged pod sees only its own GPU.
	trainer := incident.Trainer("afterwards")
	container := node.Privileged(node.WithGPUs(node.Container("main", trainer.Command(time.Second)...), 1))
	pod := incident.TrainerPod(string(trainer), node.Guarded, container)
	pod.Spec.Containers[0].Image = g.GlibcImage(t)
	incident.RunTrainers(t, g.Node, pod, trainer)
	assert.Regexp(t, `^GPU 0: .*\n$`, node.Must(t, node.In(pod, "main"), "nvidia-smi", "-L"))

	// Reserve: a pull that does not fit is refused.
	g.Push(t, "large")
	g.LeaveSpaceForPulls(t, 20e6)
	require.ErrorContains(t, g.Pull(t.Context(), "large"), gatetest.Refused)

	// Checkpoint: a notice makes the trainer save, and its reason is reported.
	node.Must(t, node.Run, "gpuguard", "notify", "--reason=the end", "--in=60s")
	defer node.Must(t, node.Run, "gpuguard", "notify", "--cancel")
	require.NoError(t, trainer.Wait(t.Context(), "saved"))
	_, err := g.WaitEvent(t.Context(), pod, "the end")
	require.NoError(t, err)
	assert.Contains(t, node.Must(t, node.Run, "gpuguard", "why", pod.Name), "the end")
}
