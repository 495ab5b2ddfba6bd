package gatetest

import (
	"context"
	"os"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/integration/node"
)

// UseVerifier installs gpuguard's image verifier in containerd. When the test ends, it uninstalls the verifier and
// removes the images that [CtrPull] pulled.
func (Gate) UseVerifier(t *testing.T) {
	t.Helper()
	program, err := exec.LookPath("gpuguard-verifier")
	require.NoError(t, err)
	require.NoError(t, os.MkdirAll(node.VerifierDir, 0o755))
	require.NoError(t, os.Symlink(program, node.VerifierDir+"/gpuguard"))
	t.Cleanup(func() {
		require.NoError(t, os.RemoveAll(node.VerifierDir))
		const removeImages = "ctr leases ls -q | xargs -r ctr leases rm; ctr images ls -q | xargs -r ctr images rm --sync"
		_, err := node.Run(context.WithoutCancel(t.Context()), "sh", "-c", removeImages)
		require.NoError(t, err)
	})
}

// CtrPull pulls an image into containerd's default namespace with ctr, which bypasses the gate's image service.
func CtrPull(ctx context.Context, name string) error {
	_, err := node.Run(ctx, "ctr", "images", "pull", "--hosts-dir", "/etc/containerd/certs.d", node.Image(name))
	return err
}
