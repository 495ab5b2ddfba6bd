package fencetest

import (
	"fmt"
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

// FollowsALateDriver has start run a privileged container before the driver is
// loaded, as happens at boot beside a driver container.
func FollowsALateDriver(t *testing.T, n *node.Node, start func() node.Exec) {
	t.Helper()
	n.Agent.KillFor(t)
	require.NoError(t, os.Rename(inventory.ProcDir, inventory.ProcDir+".away"))
	load := func() error { return os.Rename(inventory.ProcDir+".away", inventory.ProcDir) }
	t.Cleanup(func() { _ = load() })
	in := start()
	require.Contains(t, Opened(t, in, Guarded()), node.MIGConfig.Path, "its major is not known yet")

	require.NoError(t, n.Agent.Start(t.Context()))
	require.NoError(t, load())
	require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "the fence to follow", func() error {
		if opened := Opened(t, in, Guarded()); len(opened) > 0 {
			return fmt.Errorf("%q open", opened)
		}
		return nil
	}))
	require.NotEmpty(t, Opened(t, in, []inventory.DeviceNode{node.OtherVendorsCard}))
}
