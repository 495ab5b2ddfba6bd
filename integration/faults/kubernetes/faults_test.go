//go:build slow

package kubernetes

import (
	"context"
	"errors"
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
	// window is about as long as a round's creation, pull and stop take.
	window        = 2 * time.Second
	longestFault  = 3 * time.Second
	registryDelay = 150 * time.Millisecond

	grace = 2 * time.Second
	// stopSlack is for kubelet, which begins a stop again after an error, and after a pause of up to 15 s.
	stopSlack = 30 * time.Second
)

// sentryPod is a privileged pod with one GPU, which only the fence keeps from the others.
type sentryPod struct {
	*corev1.Pod
	faults.GPUProber
}

func newSentryPod(name, image string) sentryPod {
	sentry := faults.GPUProber{Trainer: incident.Trainer(name)}
	container := node.Privileged(node.WithGPUs(node.Container("main", sentry.Command()...), 1))
	container.Image = node.Image(image)
	pod := incident.TrainerPod(name, node.Guarded, container)
	pod.Spec.TerminationGracePeriodSeconds = new(int64(grace.Seconds()))
	// Under Never, kubelet leaves a pod pending for good if its sandbox dies between a container's creation and its start.
	pod.Spec.RestartPolicy = corev1.RestartPolicyOnFailure
	return sentryPod{pod, sentry}
}

// strike runs some faults, each at its own moment and for its own time, and returns when all have passed.
func strike(ctx context.Context, t *testing.T, random *rand.Rand, chosen []fault) error {
	t.Helper()
	var group errgroup.Group
	for _, f := range chosen {
		moment, length := time.Duration(random.Int64N(int64(window))), time.Duration(random.Int64N(int64(longestFault)))
		own := rand.New(rand.NewPCG(random.Uint64(), 0))
		t.Logf("  at %4d ms, for %4d ms: %s", moment.Milliseconds(), length.Milliseconds(), f.name)
		group.Go(func() error {
			time.Sleep(moment)
			if err := f.strike(ctx, own, func() { time.Sleep(length) }); err != nil {
				return fmt.Errorf("%s: %w", f.name, err)
			}
			return nil
		})
	}
	return group.Wait()
}

// In each round one pod is created, one pulls a new image, and the two of the round before are stopped.
func TestTheNodeRecoversFromRandomFaults(t *testing.T) {
	g, ctx := gatetest.New(t, suite.Node(t)), t.Context()
	random := rand.New(rand.NewPCG(*seed, 0))
	require.NoError(t, incident.MakeTraceDir())
	makeEveryStateFile(t, g)
	requireNoLeaks := faults.ForbidLeaks(t, g)
	s := newSaboteur(g.Node)
	kinds := s.faults()

	var stopping []sentryPod
	struck, ran, longestStop := map[string]int{}, 0, time.Duration(0)
	stop := func(afterwards func()) {
		for _, pod := range stopping {
			require.NoError(t, g.API.Pods(pod.Namespace).Delete(ctx, pod.Name, metav1.DeleteOptions{}))
		}
		afterwards()
		passed := time.Now()
		for _, pod := range stopping {
			require.NoError(t, g.Delete(ctx, pod.Pod))
			require.Empty(t, node.Processes(pod.Path()), "%s outlives its pod", pod.Name)
			pod.RequireOpenedOnly(t, pod.Allocated()...)
			if alive := pod.Marks("alive"); len(alive) > 0 {
				require.NotEmpty(t, pod.Opened(), "%s lacks its own GPU", pod.Name)
				took := alive[len(alive)-1].Time.Sub(passed)
				require.Less(t, took, grace+stopSlack, "%s outlived its deadline", pod.Name)
				ran, longestStop = ran+1, max(longestStop, took)
			}
		}
	}
	for round := range *rounds {
		t.Log("round", round, time.Now().Format(time.TimeOnly))
		image := fmt.Sprint("image-", round)
		g.PushSized(t, image, 2e6)
		starting := []sentryPod{newSentryPod(fmt.Sprint("created-", round), "base"), newSentryPod(fmt.Sprint("pulled-", round), image)}
		for _, pod := range starting {
			require.NoError(t, g.Create(ctx, pod.Pod))
		}
		random.Shuffle(len(kinds), func(i, j int) { kinds[i], kinds[j] = kinds[j], kinds[i] })
		stop(func() { require.NoError(t, strike(ctx, t, random, kinds[:faultsPerRound])) })
		for _, f := range kinds[:faultsPerRound] {
			struck[f.name]++
		}
		// A fault may fail a pod, but must leave none waiting.
		for _, pod := range starting {
			require.NoError(t, g.WaitPod(ctx, pod.Pod, "start or fail", func() bool { return pod.Status.Phase != corev1.PodPending }))
		}
		stopping = starting
		// As if the rounds were far apart: a gate that crashes this often would only forward.
		require.NoError(t, os.RemoveAll(paths.GateStarts))
	}
	stop(func() {})
	t.Logf("%d faults: %v", *rounds*faultsPerRound, struck)
	t.Logf("%d of %d pods ran; the last to stop did so %v after its round's faults", ran, *rounds*2, longestStop.Round(time.Second/10))
	t.Log("truncated:", slices.Sorted(maps.Keys(s.truncated)))
	assert.Greater(t, ran, *rounds, "most pods never ran, and so show nothing")

	g.Registry.Intercept(nil)
	requireNoLeaks()
	requireAllThreeJobs(t, g)
}

// makeEveryStateFile has the node store those that only some events bring.
func makeEveryStateFile(t *testing.T, g gatetest.Gate) {
	t.Helper()
	node.Configure(t, "checkpoint.max_hold = 5")
	g.UseVerifier(t)
	g.PushSized(t, "verified", 1e6)
	require.NoError(t, gatetest.CtrPull(t.Context(), "verified"))
	node.Must(t, node.Run, "gpuguard", "notify", "--warning", "--reason=a test")
}

func requireAllThreeJobs(t *testing.T, g gatetest.Gate) {
	t.Helper()
	require.NoError(t, errors.Join(g.ClearDiskPressure(t.Context()), node.WaitScan(t.Context(), func(report inventory.ScanReport) bool { return len(report.GPUs) > 0 })))
	job := incident.Trainer("afterwards")
	pod := incident.TrainerPod(string(job), node.Guarded, node.Privileged(node.WithGPUs(node.Container("main", job.Command(time.Second)...), 1)))
	pod.Spec.Containers[0].Image = g.GlibcImage(t)
	incident.RunTrainers(t, g.Node, pod, job)
	assert.Regexp(t, `^GPU 0: .*\n$`, node.Must(t, node.In(pod, "main"), "nvidia-smi", "-L"))

	g.Push(t, "large")
	g.LeaveSpaceForPulls(t, 20e6)
	require.ErrorContains(t, g.Pull(t.Context(), "large"), gatetest.Refused)

	node.Must(t, node.Run, "gpuguard", "notify", "--reason=the end", "--in=60s")
	defer node.Must(t, node.Run, "gpuguard", "notify", "--cancel")
	require.NoError(t, job.Wait(t.Context(), "saved"))
	_, err := g.WaitEvent(t.Context(), pod, "the end")
	require.NoError(t, err)
	assert.Contains(t, node.Must(t, node.Run, "gpuguard", "why", pod.Name), "the end")
}
