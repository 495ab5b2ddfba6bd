package incident

import (
	"fmt"
	"os"
	"regexp"
	"slices"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/journal"
)

var stepLine = regexp.MustCompile(`step (\d+)`)

// stepRange returns the lowest and the highest training step in a recipe's log, or zeros if the log has no steps.
func stepRange(log string) (first, last int) {
	var steps []int
	for _, match := range stepLine.FindAllStringSubmatch(log, -1) {
		step, _ := strconv.Atoi(match[1])
		steps = append(steps, step)
	}
	if len(steps) == 0 {
		return 0, 0
	}
	return slices.Min(steps), slices.Max(steps)
}

// WithRecipes mounts the repository's recipes directory at /recipes in the pod, and returns the pod.
func WithRecipes(pod *corev1.Pod) *corev1.Pod {
	node.Mount(pod, "/recipes", corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: node.Recipes()}})
	return pod
}

// PreemptAndResume interrupts a training recipe with a preemption notice, runs the recipe again in a second pod, and
// checks that training resumes at the next step. It returns the "gpuguard why" report of the first pod.
//
// makePod must return a pod that runs the recipe, with args appended to the recipe's command. The arguments are the
// checkpoint directory and the step at which to stop.
func PreemptAndResume(
	t *testing.T, n *node.Node, name string, makePod func(name string, args ...string) *corev1.Pod,
) journal.Report {
	t.Helper()
	checkpointDir := Trainer(name).Path()
	require.NoError(t, MakeTraceDir())
	require.NoError(t, os.Mkdir(checkpointDir, 0o777))

	preempted := makePod(name, checkpointDir, "1000000")
	n.RunPods(t, preempted)
	readLog := node.FollowLog(t, preempted, preempted.Spec.Containers[0].Name)
	require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "the recipe to reach step 5", func() error {
		if _, last := stepRange(readLog()); last < 5 {
			return fmt.Errorf("the container's log is:\n%s", readLog())
		}
		return nil
	}))

	node.Notify(t, "--reason", "spot reclaim", "--in", "2m")
	require.NoError(t, n.WaitEnded(t.Context(), preempted))
	assert.Equal(t, corev1.PodFailed, preempted.Status.Phase, readLog())
	assert.Contains(t, Kinds(Why(t, preempted, journal.KindExit)), journal.KindDone, "the recipe must write to the FIFO")
	_, preemptedAt := stepRange(readLog())

	node.Notify(t, "--cancel")
	resumed := makePod(name+"-resumed", checkpointDir, strconv.Itoa(preemptedAt+10))
	n.DeleteLater(t, resumed)
	require.NoError(t, n.Create(t.Context(), resumed))
	require.NoError(t, n.WaitEnded(t.Context(), resumed))

	output := node.Must(t, node.Run, "kubectl", "logs", resumed.Name)
	require.Equal(t, corev1.PodSucceeded, resumed.Status.Phase, output)
	first, last := stepRange(output)
	assert.Equal(t, [2]int{preemptedAt + 1, preemptedAt + 10}, [2]int{first, last}, "no step is lost or repeated")
	t.Logf("preempted after step %d, and resumed with step %d", preemptedAt, first)
	report := Why(t, preempted, journal.KindExit)
	for _, entry := range report.Timeline {
		if entry.Kind == journal.KindExit {
			assert.NotZero(t, *entry.ExitCode, "the recipe itself must exit with a failure")
		}
	}
	return report
}
