package gate

import (
	"context"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuguard/gpuguard/integration/gatetest"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/containerd"
	"github.com/gpuguard/gpuguard/internal/paths"
)

// callOnce calls the gate as kubelet does at startup: one call on a new connection, with no retry.
func callOnce(t *testing.T) error {
	t.Helper()
	conn, err := containerd.Dial(paths.GateSocket)
	require.NoError(t, err)
	defer conn.Close()
	ctx, cancel := context.WithTimeout(t.Context(), node.Timeout())
	defer cancel()
	_, err = cri.NewImageServiceClient(conn).ImageFsInfo(ctx, &cri.ImageFsInfoRequest{})
	return err
}

func TestUnderSystemdEveryNewCallIsAnswered(t *testing.T) {
	g := newGate(t)
	systemctl := g.GateUnderSystemd(t)
	mainPID := func() int {
		output := node.Must(t, systemctl, "show", "--value", "--property=MainPID", "gpuguard-gate.service")
		pid, err := strconv.Atoi(strings.TrimSpace(output))
		require.NoError(t, err)
		require.Positive(t, pid)
		return pid
	}

	require.NoError(t, callOnce(t), "the first call starts the service through socket activation")
	node.Must(t, systemctl, "stop", "gpuguard-gate.service")
	require.NoError(t, callOnce(t), "the socket stays open after the service has stopped")

	frozenPID := mainPID()
	// The call must come after the freeze: a connection that the gate has already accepted is closed when the gate dies.
	require.NoError(t, node.Freeze(t.Context(), frozenPID))
	require.NoError(t, callOnce(t), "systemd's watchdog replaces a frozen gate")
	healthyPID := mainPID()
	assert.NotEqual(t, frozenPID, healthyPID)

	// systemd's watchdog must not replace a healthy gate. Run a pod, and wait until the watchdog's timeout has passed.
	g.PushSized(t, "app", mb)
	g.RunPods(t, gatetest.Pod("after-the-freeze", "app", 0))
	require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "the gate to run for more than 10 s", func() error {
		_, err := node.Run(t.Context(), "sh", "-c", `test $(($(date +%s) - $(stat -c %Y "$1"))) -gt 10`, "sh", paths.GateStarts)
		return err
	}))
	assert.Equal(t, healthyPID, mainPID())

	// Kill the gate more often than systemd's default start limit allows, which is five starts in ten seconds.
	for range 8 {
		pid := mainPID()
		require.NoError(t, syscall.Kill(pid, syscall.SIGKILL))
		require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "the gate to exit", func() error {
			if syscall.Kill(pid, 0) == nil {
				return syscall.EEXIST
			}
			return nil
		}))
		require.NoError(t, callOnce(t))
	}
}
