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

func script(command []string) string { return strings.Join(command, " ") }

func TestSignalReachesEveryRankButNoWorker(t *testing.T) {
	n := suite.Node(t)
	image := n.InitImage(t)
	for name, c := range map[string]struct {
		wrapper           []string
		signal, traceName string
	}{
		"tini":      {[]string{"tini", "-g", "--"}, "usr1", incident.USR1},
		"dumb-init": {[]string{"dumb-init", "sh", "-c", `"$@"; exit $?`, "sh"}, "usr1", incident.USR1},
		// The launcher catches this one, and would hand it to the workers too.
		"sigterm": {nil, "term", incident.TERM},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			ranks := []incident.Trainer{incident.Trainer(name + "-0"), incident.Trainer(name + "-1")}
			workers := []incident.Trainer{ranks[0] + "-worker", ranks[1] + "-worker"}
			command := append(c.wrapper, "workload", "launch")
			for i, rank := range ranks {
				command = append(command, script(rank.Command(time.Second, "-worker", workers[i].Path())))
			}
			container := node.Container("trainer", command...)
			container.Image = image
			pod := incident.TrainerPod(name, node.Guarded, container)
			pod.Annotations["gpuguard.io/checkpoint-signal"] = c.signal
			incident.RunTrainers(t, n, pod, append(ranks, workers...)...)
			assert.Contains(t, node.Must(t, node.In(pod, "trainer"), "cat", "/proc/1/environ"), "TORCH_ELASTIC_SHUTDOWN_TIMEOUT=120\x00")
			require.NoError(t, n.Delete(t.Context(), pod))

			for i, rank := range ranks {
				require.Equal(t, []string{c.traceName}, rank.Signals())
				require.True(t, rank.Saved())
				// The stop signal may reach it, once the save is over.
				for _, got := range workers[i].Marks("signal") {
					assert.True(t, got.Time.After(rank.Marks("saved")[0].Time), got.Detail)
				}
			}
			assert.Regexp(t, `to "workload" \(PID \d+\), "workload" \(PID \d+\)\n`, node.Must(t, node.Run, "gpuguard", "why", pod.Name))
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
	run := fencetest.Docker(t, node.In(pod, "runner"))
	node.Must(t, run("--detach", "--volume="+incident.TraceDir+":"+incident.TraceDir), "sh", "-c", script(trainer.Command(2*time.Second))+"; exit $?")
	require.NoError(t, trainer.Wait(t.Context(), "ready"))
	require.NoError(t, n.Delete(t.Context(), pod))

	assert.Equal(t, []string{incident.USR1}, trainer.Signals())
	assert.True(t, trainer.Saved())
	assert.NotContains(t, incident.Kinds(incident.Why(t, pod, journal.KindDone, journal.KindExit)), journal.KindTimeout)
}
