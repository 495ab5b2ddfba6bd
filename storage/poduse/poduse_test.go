package poduse

import (
	"context"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/internal/eviction"
)

func TestTreeSize(t *testing.T) {
	const size = 1 << 20
	dir, outside := t.TempDir(), t.TempDir()
	require.NoError(t, os.MkdirAll(dir+"/a/b", 0o755))
	for _, path := range []string{dir + "/a/b/file", outside + "/file"} {
		require.NoError(t, os.WriteFile(path, make([]byte, size), 0o600))
	}
	require.NoError(t, os.Link(dir+"/a/b/file", dir+"/again"))
	require.NoError(t, os.Symlink(outside, dir+"/out"))
	require.NoError(t, syscall.Mkfifo(dir+"/fifo", 0o600))
	assert.InEpsilon(t, size, treeSize(t.Context(), dir), 0.05)
	assert.Zero(t, treeSize(t.Context(), filepath.Join(dir, "missing")))

	ended, cancel := context.WithCancel(t.Context())
	cancel()
	assert.Zero(t, treeSize(ended, dir))
}

func TestUnwritten(t *testing.T) {
	assert.EqualValues(t, 30, Usage{Request: 50, Written: 20}.Unwritten())
	assert.Zero(t, Usage{Request: 50, Written: 70}.Unwritten())
	assert.Zero(t, Usage{Request: 50, Written: 20, Partial: true}.Unwritten())
}

func TestFilling(t *testing.T) {
	usage, entitled := eviction.FilesystemUsage{Capacity: 1000}, Usage{Written: 400, Request: 500}
	worst, found := Filling([]Usage{entitled, {Written: 200, Request: 10}, {Written: 60}}, usage)
	assert.True(t, found)
	assert.EqualValues(t, 200, worst.Written)
	_, found = Filling([]Usage{entitled, {Written: 49}}, usage)
	assert.False(t, found)
}
