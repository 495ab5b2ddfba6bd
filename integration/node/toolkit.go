package node

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

const nvidiaRuntimeConfigPath = "/etc/nvidia-container-runtime/config.toml"

// nvidiaRuntimeConfigTemplate makes nvidia-container-runtime accept every form of GPU request, as the GPU Operator can
// configure it to. The argument is the path of nvidia-cdi-hook.
const nvidiaRuntimeConfigTemplate = `accept-nvidia-visible-devices-as-volume-mounts = true
nvidia-container-cli = { root = "` + DriverRoot + `" }
nvidia-container-runtime = { mode = "jit-cdi", runtimes = ["runc"] }
nvidia-ctk = { path = %q }
`

// resetNVIDIARuntime writes the node's default config for nvidia-container-runtime.
func resetNVIDIARuntime(context.Context) error {
	hook := filepath.Join(cacheDir(), "toolkit/nvidia-cdi-hook")
	return WriteFile(nvidiaRuntimeConfigPath, fmt.Sprintf(nvidiaRuntimeConfigTemplate, hook))
}

// ConfigureNVIDIARuntime replaces the config of nvidia-container-runtime until the test ends.
func ConfigureNVIDIARuntime(tb testing.TB, config string) {
	tb.Helper()
	undo(tb, resetNVIDIARuntime)
	require.NoError(tb, WriteFile(nvidiaRuntimeConfigPath, config))
}

// Toolkit returns the path of a program from the real NVIDIA Container Toolkit.
func Toolkit(t *testing.T, program string) string {
	t.Helper()
	return requireTool(t, "toolkit", program)
}

// GenerateCDISpec runs nvidia-ctk to write a CDI spec for the simulated GPUs. The file is removed when the test ends.
func GenerateCDISpec(t *testing.T, path string, flags ...string) {
	t.Helper()
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
	undo(t, func(context.Context) error { return os.RemoveAll(path) })
	command := []string{
		Toolkit(t, "nvidia-ctk"), "cdi", "generate",
		"--format=json",
		"--output=" + path,
		"--driver-root=" + DriverRoot,
		"--dev-root=/",
		"--nvidia-cdi-hook-path=" + Toolkit(t, "nvidia-cdi-hook"),
	}
	Must(t, Run, append(command, flags...)...)
}
