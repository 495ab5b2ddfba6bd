package delivery

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/integration/fencetest"
	"github.com/gpuguard/gpuguard/integration/incident"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/journal"
)

// shellCommand joins arguments into a shell command line, without quoting.
func shellCommand(args []string) string {
	return strings.Join(args, " ")
}

func TestSignalReachesEveryRankButNoWorker(t *testing.T) {
	n := suite.Node(t)
	image := n.InitImage(t)
	for name, tc := range map[string]struct {
		wrapper []string
		signal  string
		// traceName is the signal's name in a trainer's trace.
		traceName string
	}{
		"tini": {
			wrapper:   []string{"tini", "-g", "--"},
			signal:    "usr1",
			traceName: incident.USR1,
		},
		"dumb-init": {
			wrapper:   []string{"dumb-init", "sh", "-c", `"$@"; exit $?`, "sh"},
			signal:    "usr1",
			traceName: incident.USR1,
		},
		// The launcher catches SIGTERM, and would forward it to the workers too.
		"sigterm": {signal: "term", traceName: incident.TERM},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			ranks := []incident.Trainer{incident.Trainer(name + "-0"), incident.Trainer(name + "-1")}
			workers := []incident.Trainer{ranks[0] + "-worker", ranks[1] + "-worker"}
			command := append(tc.wrapper, "workload", "launch")
			for i, rank := range ranks {
				command = append(command, shellCommand(rank.Command(time.Second, "-worker", workers[i].Path())))
			}
			container := node.Container("trainer", command...)
			container.Image = image
			pod := incident.TrainerPod(name, node.Guarded, container)
			pod.Annotations["gpuguard.io/checkpoint-signal"] = tc.signal
			incident.RunTrainers(t, n, pod, append(ranks, workers...)...)
			environ := node.Must(t, node.In(pod, "trainer"), "cat", "/proc/1/environ")
			assert.Contains(t, environ, "TORCH_ELASTIC_SHUTDOWN_TIMEOUT=120\x00")
			require.NoError(t, n.Delete(t.Context(), pod))

			for i, rank := range ranks {
				require.Equal(t, []string{tc.traceName}, rank.Signals())
				require.True(t, rank.Saved())
				// A worker may get the stop signal, but only after its rank has saved.
				for _, signal := range workers[i].TraceLines("signal") {
					assert.True(t, signal.Time.After(rank.TraceLines("saved")[0].Time), signal.Detail)
				}
			}
			why := node.Must(t, node.Run, "gpuguard", "why", pod.Name)
			assert.Regexp(t, `to "workload" \(PID \d+\), "workload" \(PID \d+\)\n`, why)
		})
	}
}

func TestSignalReachesAWorkloadInNestedDocker(t *testing.T) {
	n := suite.Node(t)
	n.ClearDiskPressureLater(t)
	trainer := incident.Trainer("nested")
	daemon := node.Privileged(node.Container("runner", incident.Dockerd...))
	var err error
	daemon.Image, err = n.DockerImage()
	require.NoError(t, err)
	pod := incident.TrainerPod(string(trainer), node.Guarded, daemon)
	incident.RunTrainers(t, n, pod)
	dockerRun := fencetest.Docker(t, node.In(pod, "runner"))
	inNestedContainer := dockerRun("--detach", "--volume="+incident.TraceDir+":"+incident.TraceDir)
	node.Must(t, inNestedContainer, "sh", "-c", shellCommand(trainer.Command(2*time.Second))+"; exit $?")
	require.NoError(t, trainer.Wait(t.Context(), "ready"))
	require.NoError(t, n.Delete(t.Context(), pod))

	assert.Equal(t, []string{incident.USR1}, trainer.Signals())
	assert.True(t, trainer.Saved())
	report := incident.Why(t, pod, journal.KindDone, journal.KindExit)
	assert.NotContains(t, incident.Kinds(report), journal.KindTimeout)
}
