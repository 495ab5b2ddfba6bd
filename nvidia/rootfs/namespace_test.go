package rootfs

import (
	"os"
	"os/exec"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// containerd starts runc in this way, from whichever thread is free.
func TestEnterKillsNoChild(t *testing.T) {
	for range 20 {
		child := exec.CommandContext(t.Context(), "sleep", "0.02")
		child.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
		require.NoError(t, child.Start())
		for range 10 {
			// Only root gets in, but anybody's call takes a thread.
			if err := InMountNamespace(os.Getpid(), func(Descriptors) error { return nil }); err != nil {
				require.ErrorIs(t, err, os.ErrPermission)
			}
		}
		assert.NoError(t, child.Wait())
	}
}
