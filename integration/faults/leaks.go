// Package faults has the helpers that the fault injection tests and the load tests share.
package faults

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/moby/sys/mountinfo"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/cmd/gpuguard/agent"
	"github.com/gpuguard/gpuguard/integration/gatetest"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/cgroup"
	"github.com/gpuguard/gpuguard/storage/api"
)

// NewLeakCheck records the processes, pod cgroups and mounts of a node that has no pods. The returned function
// waits until the node has no others, and no reservations or leftovers of containers. It fails the test if
// that does not happen in time.
func NewLeakCheck(t *testing.T, g gatetest.Gate) (check func()) {
	t.Helper()
	before := listResources(t)
	existedBefore := func(resource string) bool { return slices.Contains(before, resource) }
	return func() {
		t.Helper()
		require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "all resources to be released", func() error {
			leaked := slices.DeleteFunc(listResources(t), existedBefore)
			if len(leaked) > 0 {
				return errors.New(strings.Join(leaked, "\n"))
			}
			return nil
		}))
		g.AwaitStatus(t, "all reservations to be released", func(status api.Status) bool {
			return len(status.Pulls) == 0 && status.Filesystems[0].Bytes.Reserved == 0
		})
		// Allow task sockets. If a shim's "start" command is killed, containerd does not run the shim's
		// "delete" command, so nothing can remove that shim's socket.
		g.RequireNoLeftovers(t, node.TaskSockets)
	}
}

// listResources describes each process, pod cgroup and mount of the node.
func listResources(t *testing.T) []string {
	t.Helper()
	mounts, err := mountinfo.GetMounts(nil)
	require.NoError(t, err)
	resources := slices.Concat(listProcesses(), listPodCgroups())
	for _, mount := range mounts {
		resources = append(resources, "the mount "+mount.Mountpoint)
	}
	return resources
}

// listProcesses describes each process by its command line and not by its PID, because a daemon that was
// killed and restarted has a new PID. Processes with the same command line are numbered.
func listProcesses() []string {
	var processes []string
	countByCommand := map[string]int{}
	files, _ := filepath.Glob("/proc/[0-9]*/cmdline")
	for _, file := range files {
		cmdline, _ := os.ReadFile(file)
		command := string(cmdline)
		// Skip the agent's GPU scan, which can be running at any time.
		if command == "" || strings.Contains(command, agent.ScanCommand) {
			continue
		}
		countByCommand[command]++
		processes = append(processes, fmt.Sprintf("process %d of %q", countByCommand[command], command))
	}
	return processes
}

// listPodCgroups describes the cgroup of each pod, and every cgroup below it.
func listPodCgroups() []string {
	var cgroups []string
	_ = filepath.WalkDir(cgroup.Mountpoint, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() && strings.Contains(path, "/pod") {
			cgroups = append(cgroups, "the cgroup "+path)
		}
		return nil
	})
	return cgroups
}
