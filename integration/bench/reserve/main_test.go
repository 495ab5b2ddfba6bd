// Package reserve compares calls through the gate with direct calls to containerd.
package reserve

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/containerd"
	"github.com/gpuguard/gpuguard/internal/paths"
)

var suite node.Suite

func TestMain(m *testing.M) {
	suite.Run(m, node.Options{Kind: node.Kubernetes, DiskSize: 8e9})
}

// connectToGate returns the node, and a client for CRI's image service that goes through the gate.
func connectToGate(b *testing.B) (*node.Node, cri.ImageServiceClient) {
	b.Helper()
	n := suite.Node(b)
	conn, err := containerd.Dial(paths.GateSocket)
	require.NoError(b, err)
	b.Cleanup(func() {
		require.NoError(b, n.ClearDiskPressure(context.WithoutCancel(b.Context())))
		require.NoError(b, conn.Close())
	})
	gate := cri.NewImageServiceClient(conn)
	require.NoError(b, pull(b, gate, "base"))
	return n, gate
}

func pull(b *testing.B, service cri.ImageServiceClient, name string) error {
	b.Helper()
	request := &cri.PullImageRequest{Image: &cri.ImageSpec{Image: node.Image(name)}}
	_, err := service.PullImage(b.Context(), request, grpc.WaitForReady(true))
	return err
}

// resetImages removes the benchmark's images, gpuguard's leases and the gate's history, so that the next
// pull is of an image that neither the gate nor containerd has seen.
func resetImages(b *testing.B, n *node.Node, gate cri.ImageServiceClient) {
	b.Helper()
	require.NoError(b, n.RemoveImages(b.Context()))
	const removeLeasesAndSync = `ctr -n k8s.io leases ls -q | grep gpuguard | ` +
		`xargs -r ctr -n k8s.io leases rm --sync; sync -f "$1"`
	_, err := node.Run(b.Context(), "sh", "-c", removeLeasesAndSync, "sh", paths.State)
	require.NoError(b, err)
	require.NoError(b, n.RestartGateWithoutHistory(b.Context()))
	require.NoError(b, pull(b, gate, "base"))
}
