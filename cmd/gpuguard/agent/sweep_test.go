package agent

import (
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/internal/api/v1"
)

func TestRemoveDeadSocketsKeepsLiveAndNewSockets(t *testing.T) {
	dir := t.TempDir()
	listen := func(name string, age time.Duration) *net.UnixListener {
		path := filepath.Join(dir, name)
		listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: path})
		require.NoError(t, err)
		listener.SetUnlinkOnClose(false)
		require.NoError(t, os.Chtimes(path, time.Time{}, time.Now().Add(-age)))
		return listener
	}
	defer listen("live.sock", time.Hour).Close()
	require.NoError(t, listen("dead.sock", time.Hour).Close())
	require.NoError(t, listen("young.sock", -time.Hour).Close())

	removeDeadSockets(t.Context(), dir)
	remaining, err := api.ShimSockets(dir)
	require.NoError(t, err)
	assert.Equal(t, []string{filepath.Join(dir, "live.sock"), filepath.Join(dir, "young.sock")}, remaining)
}
