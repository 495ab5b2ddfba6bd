package rootfs

import (
	"os"
	"os/exec"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// containerd starts runc with a parent-death signal, from any free thread. If InMountNamespace
// made such a thread exit, runc would be killed.
func TestInMountNamespaceDoesNotKillChildProcesses(t *testing.T) {
	for range 20 {
		child := exec.CommandContext(t.Context(), "sleep", "0.02")
		child.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
		require.NoError(t, child.Start())
		for range 10 {
			// Only root can enter the namespace, but the call locks a thread for any user.
			if err := InMountNamespace(os.Getpid(), func(Descriptors) error { return nil }); err != nil {
				require.ErrorIs(t, err, os.ErrPermission)
			}
		}
		assert.NoError(t, child.Wait())
	}
}
