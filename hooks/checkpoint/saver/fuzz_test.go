package saver

import (
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A workload chooses its own name, which is the first line of its status.
func FuzzANameForgesNoStatus(f *testing.F) {
	before, err := readProcess(os.Getpid())
	require.NoError(f, err)
	started := statField(os.Getpid(), statStartTime)
	rename := func(name string) error { return os.WriteFile("/proc/self/comm", []byte(name), 0) }
	if err := rename(before.Name); err != nil {
		f.Skip(err)
	}
	f.Cleanup(func() { assert.NoError(f, rename(before.Name)) })
	for _, name := range []string{"pt_data_worker", "tmux: server", "a\nState:\tZ", "\nPPid:\t1", "a) Z 1"} {
		f.Add(name)
	}
	f.Fuzz(func(t *testing.T, name string) {
		require.NoError(t, rename(name))
		got, err := readProcess(os.Getpid())
		require.NoError(t, err)
		// The kernel ends a name at the first of these, and escapes the others.
		if name != "" && !strings.ContainsAny(name, "\x00\n\\") {
			assert.Equal(t, strings.TrimSpace(name[:min(len(name), 15)]), got.Name)
		}
		assert.Equal(t, os.Getppid(), got.parent)
		assert.True(t, got.catches(syscall.SIGSEGV), "Go's runtime does")
		assert.False(t, got.zombie)
		assert.Equal(t, started, statField(os.Getpid(), statStartTime))
	})
}
