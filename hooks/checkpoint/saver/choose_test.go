package saver

import (
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/internal/config"
)

// The parents of processes that have no parent in the container.
const shim, pause = 100, 101

type trait func(*Process)

func catching(p *Process)  { p.caught = 1<<(syscall.SIGUSR1-1) | 1<<(syscall.SIGTERM-1) }
func goProgram(p *Process) { p.caught = 0xfffffffd7fc1feff }
func exitTrap(p *Process)  { p.caught = 0x43817efb }
func gpu(p *Process)       { p.HasGPU = true }
func busy(p *Process)      { p.busy = true }
func waiting(p *Process)   { p.waiting = true }
func fork(p *Process)      { p.forked = true }

func proc(pid, parent int, command string, traits ...trait) Process {
	args := strings.Fields(command)
	p := Process{PID: pid, parent: parent, Name: args[0], program: args[0], args: args}
	for _, apply := range traits {
		apply(&p)
	}
	return p
}

// chooseAmong takes the first process as the container's main process.
func chooseAmong(t *testing.T, target string, signal syscall.Signal, processes ...Process) Choice {
	t.Helper()
	annotations := config.DefaultAnnotations()
	require.NoError(t, annotations.Apply("checkpoint-target", target))
	return tree{processes: processes, main: processes[0]}.choose(annotations.Checkpoint.Target, signal)
}

func pids(processes []Process) (result []int) {
	for _, p := range processes {
		result = append(result, p.PID)
	}
	return result
}

func TestTargets(t *testing.T) {
	training := []Process{
		proc(1, shim, "tini"), proc(2, 1, "bash run.sh", catching), proc(3, 2, "torchrun train.py"),
		proc(4, 3, "python /app/train.py", catching), proc(5, 3, "python /app/train.py", catching),
		proc(6, 4, "python /app/train.py", catching, fork), proc(7, shim, "debugger", catching),
	}
	launched := []Process{
		proc(1, shim, "pt_elastic /bin/torchrun train.py", catching), proc(2, 1, "python train.py", catching),
		proc(3, 1, "python train.py", catching), proc(4, 2, "pt_data_worker train.py", catching),
	}
	for _, tc := range []struct {
		target    string
		processes []Process
		want      []int
	}{
		{"auto", training, []int{4, 5}},
		{"name:train*.py", training, []int{4, 5}},
		{"name:eval", training, nil},
		{"name:debugger", training, []int{7}},
		{"main", training, []int{1}},
		{"handlers", training, []int{2, 4, 5, 6, 7}},
		{"auto", launched, []int{2, 3}},
		{"name:train.py", launched, []int{2, 3}},
		{"name:torchrun", launched, []int{1}},
		{"name:node", []Process{proc(1, shim, "node job.js", catching)}, []int{1}},
		{"main", []Process{proc(1, shim, "python")}, nil},
	} {
		assert.Equal(t, tc.want, pids(chooseAmong(t, tc.target, syscall.SIGUSR1, tc.processes...).Savers), tc.target)
	}
}

func TestAuto(t *testing.T) {
	// Each case has the savers for SIGUSR1 and for SIGTERM.
	for name, tc := range map[string]struct {
		usr1, term []int
		processes  []Process
	}{
		"no handler":               {nil, nil, []Process{proc(1, shim, "python")}},
		"a shell's own trap":       {[]int{1}, []int{1}, []Process{proc(1, shim, "sh", catching), proc(2, 1, "sleep")}},
		"bash with a trap on EXIT": {nil, nil, []Process{proc(1, shim, "bash", exitTrap)}},
		"only a data loader":       {nil, nil, []Process{proc(1, shim, "python"), proc(2, 1, "pt_data_worker", catching)}},
		"a step under Node.js":     {[]int{2}, []int{2}, []Process{proc(1, shim, "node", catching), proc(2, 1, "python", catching)}},
		"a trap above a Go program": {[]int{2, 1}, []int{2}, []Process{
			proc(1, shim, "sh", catching), proc(2, 1, "rclone", goProgram),
		}},
		"nested Docker with a shared PID namespace": {[]int{4}, []int{4}, []Process{
			proc(1, shim, "dockerd", goProgram), proc(2, 1, "containerd", goProgram),
			proc(3, pause, "containerd-shim", goProgram), proc(4, 3, "python", catching),
		}},
		"a launch module that has opened the GPUs too": {[]int{2, 3}, []int{2, 3}, []Process{
			proc(1, shim, "python", catching, gpu), proc(2, 1, "python", catching, gpu), proc(3, 1, "python", catching, gpu, busy),
		}},
		"an unknown launcher above a shell": {[]int{3}, []int{3}, []Process{
			proc(1, shim, "executor", goProgram), proc(2, 1, "sh"), proc(3, 2, "python", catching),
		}},
		"a busy launcher above a GPU process": {[]int{2}, []int{2}, []Process{
			proc(1, shim, "start", catching, busy), proc(2, 1, "python", catching, gpu),
		}},
		"a launcher with daemons and an idle rank": {[]int{4, 5}, []int{4, 5}, []Process{
			proc(1, shim, "start", catching), proc(2, 1, "store", catching), proc(3, 1, "node-daemon", catching),
			proc(4, 3, "python", catching, busy), proc(5, 3, "python", catching), proc(6, 3, "dashboard", catching),
		}},
		"an idle task of Ray": {[]int{4}, []int{4}, []Process{
			proc(1, shim, "python", catching), proc(2, 1, "raylet", catching), proc(3, 2, "ray::DashboardA", catching, busy),
			proc(4, 2, "ray::train", catching), proc(5, 2, "ray::IDLE", catching), proc(6, 1, "gcs_server", catching),
		}},
		"a trainer with a monitor and an uploader": {[]int{1}, []int{1}, []Process{
			proc(1, shim, "python", catching, gpu), proc(2, 1, "nvidia-smi", catching, gpu), proc(3, 1, "aws", catching, busy),
		}},
		"a CPU trainer with a helper": {[]int{1}, []int{1}, []Process{
			proc(1, shim, "python", catching, busy), proc(2, 1, "tensorboard", catching),
		}},
		"an idle trainer with a Go helper": {[]int{2, 1}, []int{1}, []Process{
			proc(1, shim, "python", catching), proc(2, 1, "wandb-core", goProgram),
		}},
		"a Go launcher that waits for a Go trainer": {[]int{2}, []int{2}, []Process{
			proc(1, shim, "executor", goProgram, waiting), proc(2, 1, "trainer", goProgram),
		}},
		"a first rank that starts the second": {[]int{1, 2}, []int{1, 2}, []Process{
			proc(1, shim, "python", catching, gpu, busy), proc(2, 1, "python", catching, gpu, busy),
			proc(3, 1, "python", catching, gpu, busy, fork),
		}},
		"forks that open the GPUs": {[]int{2}, []int{2}, []Process{
			proc(1, shim, "python", catching), proc(2, 1, "python", catching, fork, gpu),
		}},
		"a trainer with the name of a launcher": {[]int{1}, []int{1}, []Process{proc(1, shim, "accelerate", catching, gpu)}},
		"a step that was started by an exec": {[]int{3}, []int{3}, []Process{
			proc(1, shim, "tail"), proc(2, shim, "sh"), proc(3, 2, "python", catching),
		}},
		"an exec beside a shell that keeps the container running": {[]int{1, 2}, []int{2}, []Process{
			proc(1, shim, "sh", catching), proc(2, shim, "python", catching),
		}},
		"a probe beside a shell that saves": {[]int{1}, []int{1}, []Process{
			proc(1, shim, "sh", catching), proc(2, shim, "health-probe", goProgram),
		}},
	} {
		for signal, want := range map[syscall.Signal][]int{syscall.SIGUSR1: tc.usr1, syscall.SIGTERM: tc.term} {
			choice := chooseAmong(t, "auto", signal, tc.processes...)
			assert.Equal(t, want, pids(choice.Savers), "%s, %s", name, signal)

			catchers := filter(tc.processes, func(p Process) bool { return p.catches(signal) })
			assert.ElementsMatch(t, pids(catchers), pids(append(choice.Savers, choice.PassedOver...)), name)
			for _, p := range choice.PassedOver {
				assert.NotContains(t, p.Reason, "checkpoint-target", "%s: process %d has no reason of its own", name, p.PID)
			}
		}
	}
}

func TestGetsStopSignal(t *testing.T) {
	reaches := func(processes ...Process) bool {
		return chooseAmong(t, "auto", syscall.SIGTERM, processes...).GetsStopSignal(processes[len(processes)-1])
	}
	assert.True(t, reaches(proc(1, shim, "docker-init"), proc(2, 1, "python")))
	assert.True(t, reaches(proc(1, shim, "docker-init"), proc(2, 1, "pt_elastic"), proc(3, 2, "python")))
	assert.True(t, reaches(proc(1, shim, "unknown-launcher", catching), proc(2, 1, "python")))
	assert.False(t, reaches(proc(1, shim, "docker-init"), proc(2, 1, "dockerd", goProgram), proc(3, 2, "python")))
	assert.False(t, reaches(proc(1, shim, "sh", catching), proc(2, 1, "python")))
	assert.False(t, reaches(proc(1, shim, "tini"), proc(2, shim, "python")), "an exec")
}

func TestActivityIsMeasuredOnlyIfItCanDecide(t *testing.T) {
	needs := func(processes ...Process) bool {
		return tree{processes: processes, main: processes[0]}.needsActivity(syscall.SIGTERM)
	}
	assert.False(t, needs(proc(1, shim, "torchrun", catching), proc(2, 1, "python", catching), proc(3, 2, "python", catching, fork)))
	assert.False(t, needs(proc(1, shim, "sh", catching), proc(2, 1, "python", catching)))
	assert.True(t, needs(proc(1, shim, "python", catching), proc(2, 1, "python", catching)))
	assert.True(t, needs(proc(1, shim, "sh", catching), proc(2, shim, "python", catching)))
}
