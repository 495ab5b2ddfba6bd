package agent

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func requireChange(t *testing.T, changed <-chan struct{}) {
	t.Helper()
	select {
	case <-changed:
	case <-time.After(time.Minute):
		require.Fail(t, "no change was reported")
	}
}

func TestWatchDirPollsADirectoryThatCannotBeWatched(t *testing.T) {
	file := filepath.Join(t.TempDir(), "file")
	require.NoError(t, os.WriteFile(file, nil, 0o600))
	changed := watchDir(t.Context(), filepath.Join(file, "dir"))
	requireChange(t, changed)
	requireChange(t, changed)
}

func TestWatchDirWatchesADirectoryAgainAfterItsRemoval(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "dir")
	changed := watchDir(t.Context(), dir)
	require.NoError(t, os.Remove(dir))
	requireChange(t, changed)

	require.NoError(t, os.WriteFile(filepath.Join(dir, "file"), nil, 0o600))
	requireChange(t, changed)
}
