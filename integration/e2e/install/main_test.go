// Package install tests the packages, the installer and the chart, on a node that begins without gpuguard.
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

// later runs a command when the test ends.
func later(t *testing.T, in node.Exec, command ...string) {
	t.Helper()
	t.Cleanup(func() {
		_, err := in(context.WithoutCancel(t.Context()), command...)
		assert.NoError(t, err)
	})
}

// refused returns the error of a command that must fail.
func refused(t *testing.T, in node.Exec, command ...string) string {
	t.Helper()
	output, err := in(t.Context(), command...)
	require.Error(t, err, output)
	return err.Error()
}

// withPackage installs the deb, and at the end finds the node as it was.
func withPackage(t *testing.T) *node.Node {
	t.Helper()
	n := suite.Node(t)
	before := installtest.Configuration(t)
	t.Cleanup(func() {
		ctx := context.WithoutCancel(t.Context())
		if _, err := os.Stat(installtest.Program); err == nil {
			_, err = gpuguard(ctx, "uninstall", "--restart")
			assert.NoError(t, err)
		}
		_, err := dpkg(ctx, "--purge", "gpuguard")
		assert.NoError(t, errors.Join(err, n.AwaitKubelet(ctx)))
		assert.Equal(t, before, installtest.Configuration(t))
	})
	node.Must(t, dpkg, "--install", installtest.Deb(node.Release))
	return n
}

// withRuntimeClass adds the packaged one.
func withRuntimeClass(t *testing.T) {
	t.Helper()
	node.Must(t, kubectl, "create", "--validate=false", "--filename=/usr/share/gpuguard/runtimeclass.yaml")
	later(t, kubectl, "delete", "runtimeclass", "gpuguard")
}

// replaceFile gives a file other content until the test ends, and then restarts the units.
func replaceFile(t *testing.T, path, content string, units ...string) {
	t.Helper()
	usual, err := os.ReadFile(path)
	existed := err == nil
	restart := func(ctx context.Context) error {
		if len(units) == 0 {
			return nil
		}
		_, reloadErr := systemctl(ctx, "daemon-reload")
		_, _ = systemctl(ctx, append([]string{"reset-failed"}, units...)...)
		_, err := systemctl(ctx, append([]string{"restart"}, units...)...)
		return errors.Join(reloadErr, err, suite.Node(t).AwaitKubelet(ctx))
	}
	t.Cleanup(func() {
		if assert.NoError(t, os.RemoveAll(path)); existed {
			assert.NoError(t, node.WriteFile(path, string(usual)))
		}
		assert.NoError(t, restart(context.WithoutCancel(t.Context())))
	})
	require.NoError(t, errors.Join(node.WriteFile(path, content), restart(t.Context())))
}

func read(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(text)
}
