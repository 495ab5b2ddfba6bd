package install

import (
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/integration/installtest"
	"github.com/gpuguard/gpuguard/integration/node"
)

func TestTarballRunsOnOldestSupportedGlibc(t *testing.T) {
	suite.Node(t)
	libraryDir := filepath.Dir(node.Tool(t, "conda/installer/*/sysroot/lib64/libc.so.6"))
	loader := node.Tool(t, "conda/installer/*/sysroot/lib64/ld-linux-*")
	require.Contains(t, node.Must(t, node.Run, loader, "--version"), "version 2.34")

	prefix := t.TempDir()
	tarball := node.Dist(node.Release) + "/gpuguard-" + node.Release + "-linux-" + runtime.GOARCH + ".tar.gz"
	node.Must(t, node.Run, "tar", "-C", prefix, "-xzf", tarball)
	onOldGlibc := func(args ...string) string {
		t.Helper()
		command := []string{loader, "--library-path", libraryDir, prefix + "/bin/gpuguard"}
		return node.Must(t, node.Run, append(command, args...)...)
	}

	wantConfig := node.Must(t, node.Run, "gpuguard", "config", "check")
	assert.Equal(t, wantConfig, onOldGlibc("config", "check", prefix+"/share/gpuguard/config.toml"))
	// scan-gpus also loads the NVML library.
	assert.Contains(t, onOldGlibc("scan-gpus", node.DriverRoot), node.GPUs[0].UUID)

	for _, staticBinary := range []string{"containerd-shim-gpuguard-v2", "gpuguard-hook", "gpuguard-verifier"} {
		assert.NotContains(t, node.Must(t, node.Run, "readelf", "--program-headers", prefix+"/bin/"+staticBinary), "INTERP")
	}
	assert.FileExists(t, prefix+"/lib/systemd/system/gpuguard-gate.socket")
}

// A deb has no licence field, so its copyright file states the licence. TestRPMFromInstallToRemoval checks the rpm's field.
func TestDebStatesTheLicence(t *testing.T) {
	installPackage(t)
	assert.Contains(t, readFile(t, "/usr/share/doc/gpuguard/copyright"), "SPDX-License-Identifier: Apache-2.0")
}

func TestShellCompletion(t *testing.T) {
	installPackage(t)
	scripts := []string{
		"bash-completion/completions/gpuguard",
		"zsh/vendor-completions/_gpuguard",
		"fish/vendor_completions.d/gpuguard.fish",
	}
	for _, script := range scripts {
		assert.Contains(t, readFile(t, "/usr/share/"+script), "--generate-shell-completion")
	}
	assert.Contains(t, node.Must(t, gpuguard, "--generate-shell-completion"), "doctor")

	// Pressing Tab must not run the command.
	before := installtest.SnapshotConfig(t)
	for _, line := range []string{"install --res", "install --restart", "install", "install --", "install --without fence"} {
		output, _ := gpuguard(t.Context(), append(strings.Fields(line), "--generate-shell-completion")...)
		require.Equal(t, before, installtest.SnapshotConfig(t), "%s: %s", line, output)
	}
	assert.Contains(t, node.Must(t, gpuguard, "install", "--res", "--generate-shell-completion"), "--restart")
}

func TestPrometheusAlertRules(t *testing.T) {
	suite.Node(t)
	promtool := node.Tool(t, "debian/usr/bin/promtool")
	node.Must(t, node.Run, promtool, "test", "rules", node.Source("integration/e2e/install/testdata/alerts.yaml"))
}
