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

func TestTreeSizeCountsHardLinksOnceAndDoesNotFollowSymlinks(t *testing.T) {
	const size = 1 << 20
	dir := t.TempDir()
	outside := t.TempDir()
	require.NoError(t, os.MkdirAll(dir+"/a/b", 0o755))
	for _, path := range []string{dir + "/a/b/file", outside + "/file"} {
		require.NoError(t, os.WriteFile(path, make([]byte, size), 0o600))
	}
	require.NoError(t, os.Link(dir+"/a/b/file", dir+"/hardlink"))
	require.NoError(t, os.Symlink(outside, dir+"/symlink"))
	require.NoError(t, syscall.Mkfifo(dir+"/fifo", 0o600))
	assert.InEpsilon(t, size, treeSize(t.Context(), dir), 0.05)
	assert.Zero(t, treeSize(t.Context(), filepath.Join(dir, "missing")))

	cancelledCtx, cancel := context.WithCancel(t.Context())
	cancel()
	assert.Zero(t, treeSize(cancelledCtx, dir))
}

func TestUsageUnwritten(t *testing.T) {
	assert.EqualValues(t, 30, Usage{Request: 50, Written: 20}.Unwritten())
	assert.Zero(t, Usage{Request: 50, Written: 70}.Unwritten())
	assert.Zero(t, Usage{Request: 50, Written: 20, Partial: true}.Unwritten())
}

func TestFillingReportsThePodFurthestOverItsRequest(t *testing.T) {
	filesystem := eviction.FilesystemUsage{Capacity: 1000}
	withinRequest := Usage{Written: 400, Request: 500}

	worst, found := Filling([]Usage{withinRequest, {Written: 200, Request: 10}, {Written: 60}}, filesystem)
	assert.True(t, found)
	assert.EqualValues(t, 200, worst.Written)

	_, found = Filling([]Usage{withinRequest, {Written: 49}}, filesystem)
	assert.False(t, found)
}
