package checkpoint

import (
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/internal/config"
)

func TestChoose(t *testing.T) {
	const shim, pause = 100, 101
	deaf := func(pid, parent int, command string) process {
		args := strings.Fields(command)
		return process{pid: pid, parent: parent, name: args[0], program: args[0], args: args}
	}
	catching := func(pid, parent int, command string) process {
		p := deaf(pid, parent, command)
		p.caught = 1 << (syscall.SIGUSR1 - 1)
		return p
	}
	exitTrap := catching(1, shim, "bash job.sh")
	exitTrap.caught = 0x43817efb
	training := []process{
		deaf(1, shim, "tini"), catching(2, 1, "bash run.sh"), deaf(3, 2, "torchrun train.py"),
		catching(4, 3, "python /app/train.py"), catching(5, 3, "python /app/train.py"),
		catching(6, 4, "python /app/train.py"), catching(7, shim, "debugger"),
	}
	launched := []process{
		catching(1, shim, "pt_elastic /bin/torchrun train.py"), catching(2, 1, "python train.py"), catching(3, 1, "python train.py"), catching(4, 2, "pt_data_worker train.py"),
	}
	for name, c := range map[string]struct {
		target    string
		processes []process
		want      []int
	}{
		"every rank, no worker, no exec":                    {"auto", training, []int{4, 5}},
		"by script":                                         {"name:train*.py", training, []int{4, 5}},
		"by a name that nothing has":                        {"name:eval", training, nil},
		"main, through an init":                             {"main", training, []int{1}},
		"every handler":                                     {"handlers", training, []int{2, 4, 5, 6, 7}},
		"a shell's own trap":                                {"auto", []process{catching(1, shim, "sh job.sh"), deaf(2, 1, "sleep 5")}, []int{1}},
		"bash with a trap on EXIT":                          {"auto", []process{exitTrap}, nil},
		"a launcher that catches it, and its script's name": {"name:train.py", launched, []int{2, 3}},
		"under a launcher that catches it":                  {"auto", launched, []int{2, 3}},
		"the launcher, by its name":                         {"name:torchrun", launched, []int{1}},
		"a loader's worker under a trainer with no handler": {"auto", []process{deaf(1, shim, "python"), catching(2, 1, "pt_data_worker")}, nil},
		"a step under Node.js":                              {"auto", []process{catching(1, shim, "node action.js"), catching(2, 1, "python")}, []int{2}},
		"Node.js, by its name":                              {"name:node", []process{catching(1, shim, "node job.js")}, []int{1}},
		"a shell's trap above a Go program":                 {"auto", []process{catching(1, shim, "sh job.sh"), {pid: 2, parent: 1, name: "rclone", caught: 0xfffffffd7fc1feff}}, []int{2, 1}},
		"no catcher":                                        {"auto", []process{deaf(1, shim, "python")}, nil},
		"a main that would die":                             {"main", []process{deaf(1, shim, "python")}, nil},
		"inside nested Docker, with a shared PID namespace": {"auto", []process{
			catching(1, shim, "dockerd"), catching(2, 1, "containerd"), catching(3, pause, "containerd-shim"), catching(4, 3, "python"),
		}, []int{4}},
	} {
		set := config.DefaultAnnotations()
		require.NoError(t, set.Apply("checkpoint-target", c.target))
		var got []int
		for _, p := range (tree{processes: c.processes, main: c.processes[0]}).choose(set.Checkpoint.Target, syscall.SIGUSR1) {
			got = append(got, p.pid)
		}
		assert.Equal(t, c.want, got, name)
	}
}

func TestWhoGetsTheStopSignal(t *testing.T) {
	wrapped := tree{main: process{pid: 1, name: "docker-init"}}
	assert.True(t, wrapped.getsStopSignal(process{pid: 2, parent: 1}))
	assert.False(t, wrapped.getsStopSignal(process{pid: 3, parent: 2}), "a job under dockerd")
	wrapped.processes = []process{{pid: 2, parent: 1, name: "pt_elastic"}}
	assert.True(t, wrapped.getsStopSignal(process{pid: 3, parent: 2}), "a rank")
	assert.False(t, tree{main: process{pid: 1, name: "sh"}}.getsStopSignal(process{pid: 2, parent: 1}))
}
