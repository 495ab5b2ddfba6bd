// Package faults holds what the tests of faults and of load share.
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

// ForbidLeaks looks at a node that has no pods. The result waits until it has no more than it had then.
func ForbidLeaks(t *testing.T, g gatetest.Gate) (check func()) {
	t.Helper()
	before := holdings(t)
	return func() {
		t.Helper()
		require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "nothing to be left", func() error {
			if left := slices.DeleteFunc(holdings(t), func(held string) bool { return slices.Contains(before, held) }); len(left) > 0 {
				return errors.New(strings.Join(left, "\n"))
			}
			return nil
		}))
		g.AwaitStatus(t, "no reservation to be left", func(status api.Status) bool {
			return len(status.Pulls) == 0 && status.Filesystems[0].Bytes.Reserved == 0
		})
		// containerd runs no "delete" after a "start" that was killed, so nothing can remove that one's socket.
		g.RequireNoLeftovers(t, node.TaskSockets)
	}
}

func holdings(t *testing.T) []string {
	t.Helper()
	mounts, err := mountinfo.GetMounts(nil)
	require.NoError(t, err)
	held := slices.Concat(processes(), cgroups())
	for _, mount := range mounts {
		held = append(held, "the mount "+mount.Mountpoint)
	}
	return held
}

// processes goes by command lines, since a daemon that was killed has a new PID.
func processes() (held []string) {
	files, _ := filepath.Glob("/proc/[0-9]*/cmdline")
	copies := map[string]int{}
	for _, file := range files {
		// The agent may be scanning at any time.
		if command, _ := os.ReadFile(file); len(command) > 0 && !strings.Contains(string(command), agent.ScanCommand) {
			copies[string(command)]++
			held = append(held, fmt.Sprintf("process %d of %q", copies[string(command)], command))
		}
	}
	return held
}

// cgroups returns those of pods, and all below them.
func cgroups() (held []string) {
	_ = filepath.WalkDir(cgroup.Mountpoint, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() && strings.Contains(path, "/pod") {
			held = append(held, "the cgroup "+path)
		}
		return nil
	})
	return held
}
