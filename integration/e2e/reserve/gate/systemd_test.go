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

// callOnce is how kubelet starts: one call on a new connection, and no second try.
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
		pid, err := strconv.Atoi(strings.TrimSpace(node.Must(t, systemctl, "show", "--value", "--property=MainPID", "gpuguard-gate.service")))
		require.NoError(t, err)
		require.Positive(t, pid)
		return pid
	}
	require.NoError(t, callOnce(t), "the call starts the service")
	node.Must(t, systemctl, "stop", "gpuguard-gate.service")
	require.NoError(t, callOnce(t), "the socket outlives it")

	frozen := mainPID()
	// A connection that the gate has already accepted ends with the gate, so the call must come after the freeze.
	require.NoError(t, node.Freeze(t.Context(), frozen))
	require.NoError(t, callOnce(t), "the watchdog replaces a frozen gate")
	healthy := mainPID()
	assert.NotEqual(t, frozen, healthy)

	// The pod waits for longer than systemd's watchdog does.
	g.PushSized(t, "app", mb)
	g.RunPods(t, gatetest.Pod("after-the-freeze", "app", 0))
	require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "the gate to outlive two of the watchdog's periods", func() error {
		_, err := node.Run(t.Context(), "sh", "-c", `test $(($(date +%s) - $(stat -c %Y "$1"))) -gt 10`, "sh", paths.GateStarts)
		return err
	}))
	assert.Equal(t, healthy, mainPID())

	// More than systemd's default limit of five starts in ten seconds.
	for range 8 {
		pid := mainPID()
		require.NoError(t, syscall.Kill(pid, syscall.SIGKILL))
		require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "the gate to die", func() error {
			if syscall.Kill(pid, 0) == nil {
				return syscall.EEXIST
			}
			return nil
		}))
		require.NoError(t, callOnce(t))
	}
}
