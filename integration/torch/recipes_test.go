//go:build torch

package torch

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/gpuguard/gpuguard/integration/incident"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/journal"
)

var torchrun = []string{"torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1"}

// torchPod returns a pod that has the recipes, and the Python environment in the host's directory envDir.
// signal is the pod's checkpoint signal.
func torchPod(name, envDir, image, signal string, command []string) *corev1.Pod {
	container := node.Container("trainer", command...)
	container.Image = image
	container.Env = []corev1.EnvVar{
		{Name: "PATH", Value: envDir + "/bin:/bin"},
		{Name: "USER", Value: "root"},
		{Name: "GLOO_SOCKET_IFNAME", Value: "lo"},
		{Name: "OMP_NUM_THREADS", Value: "1"},
	}
	pod := incident.WithRecipes(incident.TrainerPod(name, node.Guarded, container))
	pod.Annotations["gpuguard.io/checkpoint-signal"] = signal
	node.Mount(pod, envDir, corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: envDir}})
	return pod
}

func TestSaveUnderTorchrunCanExceedItsThirtySecondTimeout(t *testing.T) {
	n := suite.Node(t)
	trainer := incident.Trainer("slow")
	command := append([]string{"torchrun", "--master-addr=127.0.0.1", "--no-python"}, trainer.Command(35*time.Second)...)
	pod := torchPod(string(trainer), node.TorchDir(t), n.PythonBaseImage(t), "SIGTERM", command)
	pod.Annotations["gpuguard.io/checkpoint-target"] = "main"
	incident.RunTrainers(t, n, pod, trainer)

	require.NoError(t, n.Delete(t.Context(), pod))
	assert.True(t, trainer.Saved())
}

func TestRecipesResumeAfterPreemption(t *testing.T) {
	// This script runs the PyTorch recipe with SIGTERM in place of SIGUSR1.
	const recipeWithSIGTERM = "import runpy, signal; signal.SIGUSR1 = signal.SIGTERM; " +
		"runpy.run_path('/recipes/pytorch.py', run_name='__main__')"
	shellWrapper := []string{"sh", "-c", `"$@"; exit $?`, "sh"}

	n := suite.Node(t)
	envDir := node.TorchDir(t)
	image := n.PythonBaseImage(t)
	cases := map[string]struct {
		signal  string
		command []string
		ranks   int
	}{
		"pytorch": {
			signal:  "SIGUSR1",
			command: slices.Concat(shellWrapper, torchrun, []string{"/recipes/pytorch.py"}),
			ranks:   2,
		},
		"lightning": {
			signal:  "SIGTERM",
			command: []string{"python", "/recipes/lightning_trainer.py"},
			ranks:   1,
		},
		"huggingface": {
			signal:  "SIGUSR1",
			command: []string{"python", "/recipes/huggingface_trainer.py"},
			ranks:   1,
		},
		// torchrun handles SIGTERM too, but must not get it: it would forward the signal to the DataLoader's
		// workers, and the signal would kill them.
		"launched-sigterm": {
			signal:  "SIGTERM",
			command: slices.Concat(torchrun, []string{"--no-python", "python", "-c", recipeWithSIGTERM}),
			ranks:   2,
		},
	}
	for name, tc := range cases {
		t.Run(name, func(t *testing.T) {
			report := incident.PreemptAndResume(t, n, name, func(podName string, args ...string) *corev1.Pod {
				return torchPod(podName, envDir, image, tc.signal, slices.Concat(tc.command, args))
			})
			index := slices.Index(incident.Kinds(report), journal.KindSignal)
			require.GreaterOrEqual(t, index, 0)
			signalEntry := report.Timeline[index]
			assert.Len(t, signalEntry.Signalled, tc.ranks,
				"every rank must be signalled, but not the launcher or a DataLoader worker")
			t.Log(signalEntry.Message)
		})
	}
}
