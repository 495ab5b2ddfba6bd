// Package install tests the packages, the installer and the Helm chart, on a node that starts without gpuguard.
package install

import (
	"context"
	"errors"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/integration/installtest"
	"github.com/gpuguard/gpuguard/integration/node"
)

var suite node.Suite

func TestMain(m *testing.M) {
	suite.Run(m, node.Options{Kind: node.Kubernetes, Bare: true})
}

var (
	gpuguard node.Exec = installtest.Gpuguard
	dpkg     node.Exec = installtest.Dpkg
)

func systemctl(ctx context.Context, args ...string) (string, error) {
	return node.Run(ctx, append([]string{"systemctl"}, args...)...)
}

func kubectl(ctx context.Context, args ...string) (string, error) {
	return node.Run(ctx, append([]string{"kubectl"}, args...)...)
}

// runOnCleanup runs a command when the test ends. The command must succeed.
func runOnCleanup(t *testing.T, in node.Exec, command ...string) {
	t.Helper()
	t.Cleanup(func() {
		_, err := in(context.WithoutCancel(t.Context()), command...)
		assert.NoError(t, err)
	})
}

// mustFail runs a command that must fail, and returns the text of its error.
func mustFail(t *testing.T, in node.Exec, command ...string) string {
	t.Helper()
	output, err := in(t.Context(), command...)
	require.Error(t, err, output)
	return err.Error()
}

// installPackage installs the deb package. When the test ends, it uninstalls gpuguard, purges the package, and checks
// that the node's config files are the same as before.
func installPackage(t *testing.T) *node.Node {
	t.Helper()
	n := suite.Node(t)
	before := installtest.SnapshotConfig(t)
	t.Cleanup(func() {
		ctx := context.WithoutCancel(t.Context())
		if _, err := os.Stat(installtest.Program); err == nil {
			_, err = gpuguard(ctx, "uninstall", "--restart")
			assert.NoError(t, err)
		}
		_, err := dpkg(ctx, "--purge", "gpuguard")
		assert.NoError(t, err)
		assert.NoError(t, n.WaitKubelet(ctx))
		assert.Equal(t, before, installtest.SnapshotConfig(t))
	})
	node.Must(t, dpkg, "--install", installtest.Deb(node.Release))
	return n
}

// createRuntimeClass creates the RuntimeClass from the package's manifest, and deletes it when the test ends.
func createRuntimeClass(t *testing.T) {
	t.Helper()
	node.Must(t, kubectl, "create", "--validate=false", "--filename=/usr/share/gpuguard/runtimeclass.yaml")
	runOnCleanup(t, kubectl, "delete", "runtimeclass", "gpuguard")
}

// replaceFile writes a file and restarts the given systemd units. When the test ends, it restores the file and
// restarts the units again.
func replaceFile(t *testing.T, path, content string, units ...string) {
	t.Helper()
	original, err := os.ReadFile(path)
	existed := err == nil

	// restart also runs during clean-up, so it continues after a step has failed.
	restart := func(ctx context.Context) error {
		if len(units) == 0 {
			return nil
		}
		_, reloadErr := systemctl(ctx, "daemon-reload")
		_, _ = systemctl(ctx, append([]string{"reset-failed"}, units...)...)
		_, restartErr := systemctl(ctx, append([]string{"restart"}, units...)...)
		kubeletErr := suite.Node(t).WaitKubelet(ctx)
		return errors.Join(reloadErr, restartErr, kubeletErr)
	}
	t.Cleanup(func() {
		assert.NoError(t, os.RemoveAll(path))
		if existed {
			assert.NoError(t, node.WriteFile(path, string(original)))
		}
		assert.NoError(t, restart(context.WithoutCancel(t.Context())))
	})

	require.NoError(t, node.WriteFile(path, content))
	require.NoError(t, restart(t.Context()))
}

func readFile(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(text)
}
