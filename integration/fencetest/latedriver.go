package fencetest

import (
	"fmt"
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

// CheckLateDriverLoad checks that the fence of a running container is updated when the NVIDIA driver is loaded after
// the container has started. That happens at boot on nodes where a driver container loads the driver.
//
// start must start a privileged container that has no GPUs.
func CheckLateDriverLoad(t *testing.T, n *node.Node, start func() node.Exec) {
	t.Helper()
	n.Agent.KillForTest(t)
	// Simulate a node without the driver by hiding the driver's directory in procfs.
	require.NoError(t, os.Rename(inventory.ProcDir, inventory.ProcDir+".away"))
	loadDriver := func() error { return os.Rename(inventory.ProcDir+".away", inventory.ProcDir) }
	t.Cleanup(func() { _ = loadDriver() })

	in := start()
	require.Contains(t, Opened(t, in, FencedNodes()), node.MIGConfig.Path, "the fence cannot know this device's major number yet")

	require.NoError(t, n.Agent.Start(t.Context()))
	require.NoError(t, loadDriver())
	require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "the fence to be updated", func() error {
		if opened := Opened(t, in, FencedNodes()); len(opened) > 0 {
			return fmt.Errorf("the container can still open %q", opened)
		}
		return nil
	}))
	require.NotEmpty(t, Opened(t, in, []inventory.DeviceNode{node.OtherVendorsCard}))
}
