//go:build torch

package torch

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/gpuguard/gpuguard/integration/incident"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/journal"
)

// rankModule has a rank that needs 5 s to save after SIGTERM, which is longer than the launchers wait.
// Its argument is the path of its trace. The rank sleeps between its steps, so it does not use the processor.
const rankModule = `import signal, sys, time

def train(trace):
    def note(event):
        with open(trace, "a") as file:
            print(time.time_ns(), event, file=file)
    stop = []
    signal.signal(signal.SIGTERM, lambda *_: stop.append(True))
    note("ready")
    while not stop:
        time.sleep(0.1)
    time.sleep(5)
    note("saved")

if __name__ == "__main__":
    train(sys.argv[1])
`

// rayDriver runs the rank as two tasks of a Ray cluster.
const rayDriver = `import ray, sys
ray.init(address="auto")

@ray.remote
def train(trace):
    import runpy
    runpy.run_path("` + rankPath + `")["train"](trace)

ray.get([train.remote(sys.argv[1]) for _ in range(2)])
`

const rankPath = incident.TraceDir + "/rank.py"

// No launcher here has a name that gpuguard knows.
func TestRanksSaveUnderLaunchersThatAreNotKnownByName(t *testing.T) {
	n := suite.Node(t)
	envDir := node.TorchDir(t)
	require.NoError(t, incident.MakeTraceDir())
	require.NoError(t, os.WriteFile(rankPath, []byte(rankModule), 0o644))
	// Without this file in its home directory, Ray asks the clouds' metadata services where it runs, even with usage statistics off.
	require.NoError(t, os.WriteFile(incident.TraceDir+"/ray_bootstrap_config.yaml", []byte("{}"), 0o644))
	rayEnv := []corev1.EnvVar{
		{Name: "HOME", Value: incident.TraceDir},
		// This makes Ray use the loopback address. Otherwise it looks for a route to a public DNS server.
		{Name: "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", Value: "0"},
	}

	// torchrun renames itself through this function.
	const unnamedTorchrun = "import torch.multiprocessing as m; m._set_thread_name = lambda _: None; " +
		"from torch.distributed.run import main; main()"
	const mpirun = `cp "$0/bin/prterun" /tmp/start && LD_LIBRARY_PATH=$0/lib exec /tmp/start --personality ompi --allow-run-as-root ` +
		`--map-by :OVERSUBSCRIBE -n 2 python "$@"`
	for name, tc := range map[incident.Trainer]struct {
		envDir   string
		launcher []string
		// exec is started in the container once the launcher is running.
		exec []string
	}{
		"torchrun": {
			envDir:   envDir,
			launcher: []string{"python", "-c", unnamedTorchrun, "--nproc-per-node=2", "--master-addr=127.0.0.1", rankPath},
		},
		"open-mpi": {envDir: envDir, launcher: []string{"sh", "-c", mpirun, envDir, rankPath}},
		"ray": {
			envDir: node.Tool(t, "conda/ray"),
			launcher: strings.Fields("ray start --head --block --num-cpus=2 --node-ip-address=127.0.0.1 --include-dashboard=false " +
				"--disable-usage-stats --object-store-memory=80000000"),
			exec: []string{"sh", "-c", `until python -c "$0" "$1" 2>/proc/1/fd/2; do sleep 1; done`, rayDriver},
		},
	} {
		t.Run(string(name), func(t *testing.T) {
			command := tc.launcher
			if tc.exec == nil {
				command = append(command, name.Path())
			}
			pod := torchPod(string(name), tc.envDir, n.PythonBaseImage(t), "SIGTERM", command)
			pod.Spec.Containers[0].Env = append(pod.Spec.Containers[0].Env, rayEnv...)
			incident.RunTrainers(t, n, pod)
			readLog := node.FollowLog(t, pod, "trainer")
			if tc.exec != nil {
				go func() { _, _ = node.In(pod, "trainer")(t.Context(), append(tc.exec, name.Path())...) }()
			}
			require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "two ranks", func() error {
				if len(name.TraceLines("ready")) < 2 {
					return fmt.Errorf("the container's log is:\n%s", readLog())
				}
				return nil
			}))

			assert.NotContains(t, readLog(), "external connectivity")
			plan := node.Must(t, node.Run, "gpuguard", "checkpoint", pod.Name, "--dry-run")
			t.Log(plan)
			assert.Equal(t, 2, strings.Count(plan, "signalled:"))
			require.NoError(t, n.Delete(t.Context(), pod))
			assert.Len(t, name.TraceLines("saved"), 2)
		})
	}
}

// The two ranks are two pods, and only the first pod is deleted.
func TestARankWhosePeerWasSignalledDoesNotSucceed(t *testing.T) {
	n := suite.Node(t)
	directory := incident.Trainer("peers").Path()
	require.NoError(t, incident.MakeTraceDir())
	require.NoError(t, os.Mkdir(directory, 0o777))
	var pods []*corev1.Pod
	for rank := range 2 {
		command := strings.Fields(fmt.Sprintf(
			"env RANK=%d WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=29500 python /recipes/pytorch.py %s 1000000", rank, directory))
		pod := torchPod(fmt.Sprint("peer-", rank), node.TorchDir(t), n.PythonBaseImage(t), "SIGUSR1", command)
		// This is the network namespace of the test node.
		pod.Spec.HostNetwork = true
		pods = append(pods, pod)
	}
	n.RunPods(t, pods...)
	readLog := node.FollowLog(t, pods[1], "trainer")
	require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "the second rank to train", func() error {
		if !strings.Contains(readLog(), "step 5") {
			return fmt.Errorf("the container's log is:\n%s", readLog())
		}
		return nil
	}))

	require.NoError(t, n.Delete(t.Context(), pods[0]))
	require.NoError(t, n.WaitEnded(t.Context(), pods[1]))
	assert.Equal(t, corev1.PodFailed, pods[1].Status.Phase)
	assert.Equal(t, journal.CauseInterrupted, incident.Why(t, pods[1], journal.KindExit).Cause)
	assert.FileExists(t, directory+"/checkpoint.pt")
}
