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

func torchPod(name, env, image, signal string, command []string) *corev1.Pod {
	container := node.Container("trainer", command...)
	container.Image = image
	container.Env = []corev1.EnvVar{{Name: "PATH", Value: env + "/bin:/bin"}, {Name: "USER", Value: "root"}, {Name: "GLOO_SOCKET_IFNAME", Value: "lo"}, {Name: "OMP_NUM_THREADS", Value: "1"}}
	pod := incident.WithRecipes(incident.TrainerPod(name, node.Guarded, container))
	pod.Annotations["gpuguard.io/checkpoint-signal"] = signal
	node.Mount(pod, env, corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: env}})
	return pod
}

func TestTorchrunLetsASaveOutlastItsOwn30Seconds(t *testing.T) {
	n := suite.Node(t)
	job := incident.Trainer("slow")
	pod := torchPod(string(job), node.TorchDir(t), n.PythonBaseImage(t), "SIGTERM",
		append([]string{"torchrun", "--master-addr=127.0.0.1", "--no-python"}, job.Command(35*time.Second)...))
	pod.Annotations["gpuguard.io/checkpoint-target"] = "main"
	incident.RunTrainers(t, n, pod, job)
	require.NoError(t, n.Delete(t.Context(), pod))
	assert.True(t, job.Saved())
}

func TestAPreemptedRunResumes(t *testing.T) {
	n := suite.Node(t)
	env, image := node.TorchDir(t), n.PythonBaseImage(t)
	for name, c := range map[string]struct {
		signal  string
		command []string
		ranks   int
	}{
		"pytorch":     {"SIGUSR1", slices.Concat([]string{"sh", "-c", `"$@"; exit $?`, "sh"}, torchrun, []string{"/recipes/pytorch.py"}), 2},
		"lightning":   {"SIGTERM", []string{"python", "/recipes/lightning_trainer.py"}, 1},
		"huggingface": {"SIGUSR1", []string{"python", "/recipes/huggingface_trainer.py"}, 1},
		// torchrun catches SIGTERM, and would pass it to the DataLoader's workers, which die of it.
		"launched-sigterm": {"SIGTERM", append(slices.Clone(torchrun), "--no-python", "python", "-c",
			"import runpy, signal; signal.SIGUSR1 = signal.SIGTERM; runpy.run_path('/recipes/pytorch.py', run_name='__main__')"), 2},
	} {
		t.Run(name, func(t *testing.T) {
			report := incident.PreemptAndResume(t, n, name, func(name string, args ...string) *corev1.Pod {
				return torchPod(name, env, image, c.signal, slices.Concat(c.command, args))
			})
			index := slices.Index(incident.Kinds(report), journal.KindSignal)
			require.GreaterOrEqual(t, index, 0)
			assert.Len(t, report.Timeline[index].Signalled, c.ranks, "every rank, and neither the launcher nor a worker")
			t.Log(report.Timeline[index].Message)
		})
	}
}
