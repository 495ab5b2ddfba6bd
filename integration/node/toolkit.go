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

// nvidiaRuntimeConfigTemplate accepts every form of request, as the GPU Operator's can.
const nvidiaRuntimeConfigTemplate = `accept-nvidia-visible-devices-as-volume-mounts = true
nvidia-container-cli = { root = "` + DriverRoot + `" }
nvidia-container-runtime = { mode = "jit-cdi", runtimes = ["runc"] }
nvidia-ctk = { path = %q }
`

func resetNVIDIARuntime(context.Context) error {
	return WriteFile(nvidiaRuntimeConfigPath, fmt.Sprintf(nvidiaRuntimeConfigTemplate, filepath.Join(cacheDir(), "toolkit/nvidia-cdi-hook")))
}

// ConfigureNVIDIARuntime replaces that runtime's settings for the length of the test.
func ConfigureNVIDIARuntime(tb testing.TB, settings string) {
	tb.Helper()
	undo(tb, resetNVIDIARuntime)
	require.NoError(tb, WriteFile(nvidiaRuntimeConfigPath, settings))
}

// Toolkit returns a program of NVIDIA's real toolkit.
func Toolkit(t *testing.T, program string) string {
	t.Helper()
	return requireTool(t, "toolkit", program)
}

// GenerateCDISpec has NVIDIA's toolkit describe the simulated GPUs, in a file that
// goes when the test ends.
func GenerateCDISpec(t *testing.T, path string, flags ...string) {
	t.Helper()
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
	undo(t, func(context.Context) error { return os.RemoveAll(path) })
	Must(t, Run, append([]string{
		Toolkit(t, "nvidia-ctk"), "cdi", "generate", "--format=json", "--output=" + path,
		"--driver-root=" + DriverRoot, "--dev-root=/", "--nvidia-cdi-hook-path=" + Toolkit(t, "nvidia-cdi-hook"),
	}, flags...)...)
}
