package incident

import (
	"errors"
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

// steps returns the first and the last that a recipe has printed.
func steps(log string) (first, last int) {
	var all []int
	for _, match := range stepLine.FindAllStringSubmatch(log, -1) {
		step, _ := strconv.Atoi(match[1])
		all = append(all, step)
	}
	if len(all) == 0 {
		return 0, 0
	}
	return slices.Min(all), slices.Max(all)
}

// WithRecipes gives a pod the checkout's recipes, at /recipes.
func WithRecipes(pod *corev1.Pod) *corev1.Pod {
	node.Mount(pod, "/recipes", corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: node.Recipes()}})
	return pod
}

// PreemptAndResume checks that a recipe goes on from the step at which a notice
// found it. makePod appends its arguments to the recipe's command. The result
// is the first run's report.
func PreemptAndResume(t *testing.T, n *node.Node, name string, makePod func(name string, args ...string) *corev1.Pod) journal.Report {
	t.Helper()
	dir := Trainer(name).Path()
	require.NoError(t, errors.Join(MakeTraceDir(), os.Mkdir(dir, 0o777)))
	preempted := makePod(name, dir, "1000000")
	n.RunPods(t, preempted)
	log := node.FollowLog(t, preempted, preempted.Spec.Containers[0].Name)
	require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "the job to train", func() error {
		if _, last := steps(log()); last < 5 {
			return fmt.Errorf("its log is:\n%s", log())
		}
		return nil
	}))
	node.Notify(t, "--reason", "spot reclaim", "--in", "2m")
	require.NoError(t, n.WaitEnded(t.Context(), preempted))
	assert.EqualValues(t, 143, preempted.Status.ContainerStatuses[0].State.Terminated.ExitCode, log())
	assert.NotContains(t, log(), "Traceback")
	_, reached := steps(log())

	node.Notify(t, "--cancel")
	resumed := makePod(name+"-resumed", dir, strconv.Itoa(reached+10))
	n.DeleteLater(t, resumed)
	require.NoError(t, errors.Join(n.Create(t.Context(), resumed), n.WaitEnded(t.Context(), resumed)))
	output := node.Must(t, node.Run, "kubectl", "logs", resumed.Name)
	require.Equal(t, corev1.PodSucceeded, resumed.Status.Phase, output)
	first, last := steps(output)
	assert.Equal(t, [2]int{reached + 1, reached + 10}, [2]int{first, last}, "no step is lost or repeated")
	t.Logf("preempted after step %d, and resumed with step %d", reached, first)
	return Why(t, preempted, journal.KindExit)
}
