package delivery

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/gpuguard/gpuguard/integration/incident"
	"github.com/gpuguard/gpuguard/integration/node"
)

func TestShellRecipeResumesAfterPreemption(t *testing.T) {
	incident.PreemptAndResume(t, suite.Node(t), "shell", func(name string, args ...string) *corev1.Pod {
		command := append([]string{"/recipes/shell.sh"}, args...)
		return incident.WithRecipes(incident.TrainerPod(name, node.Guarded, node.Container("main", command...)))
	})
}

// As in a GitHub Actions runner, a step's output goes to a log file and not to the container's log.
func TestActionsRecipePrintsTheStopCause(t *testing.T) {
	n := suite.Node(t)
	n.ClearDiskPressureLater(t)
	trainer := incident.Trainer("actions")
	stepLog := trainer.Path() + ".log"
	script := "echo 'exit 7' >/fails; /recipes/actions-step.sh /fails; echo status $? >" + stepLog + ";" +
		"echo 'echo 0 ready >" + trainer.Path() + "; sleep 1000' >/step; /recipes/actions-step.sh /step >>" + stepLog + ";" +
		"/recipes/actions-step.sh /fails >>" + stepLog + "; echo status $? >>" + stepLog
	container := node.Container("runner", "sh", "-c", script)
	container.Image = n.BashImage(t)
	pod := incident.WithRecipes(incident.TrainerPod(string(trainer), node.Guarded, container))
	incident.RunTrainers(t, n, pod, trainer)
	require.NoError(t, n.LeaveFree(incident.PressureShare))
	require.NoError(t, n.WaitEnded(t.Context(), pod))

	const want = `^status 7\n` +
		`::error title=Stopped by the node::` +
		`\{.*"evicted: the node ran low on disk; .*imagefs.available<15%.*the pod had written.*\}\n` +
		`::warning .*disk-pressure.*\n` +
		`status 7\n$`
	assert.Regexp(t, want, node.Must(t, node.Run, "cat", stepLog))
}
