package shim

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const module = "github.com/gpuguard/gpuguard/"

// The small binaries must stay small. depguard checks the direction of imports, but it sees
// only direct imports. This test sees everything that a binary links.
func TestBinariesLinkNoHeavyPackages(t *testing.T) {
	// Each entry is a prefix of import paths. An entry that ends in a newline matches only one package.
	bannedByBinary := map[string][]string{
		// The shim runs once for each pod.
		"cmd/containerd-shim-gpuguard-v2": {
			"k8s.io/", "google.golang.org/grpc\n", "github.com/NVIDIA/", "github.com/prometheus/",
			"github.com/containerd/containerd/v2/client", module + "storage/",
		},
		"cmd/gpuguard-hook":     {"github.com/containerd/", "google.golang.org/", "github.com/NVIDIA/", "net\n"},
		"cmd/gpuguard-verifier": {"k8s.io/", "github.com/containerd/", "github.com/NVIDIA/"},
		"cmd/gpuguard":          {module + "shim", module + "integration/"},
	}
	for binary, banned := range bannedByBinary {
		listing, err := exec.CommandContext(t.Context(), "go", "list", "-tags=no_grpc", "-deps", module+binary).Output()
		require.NoError(t, err)
		require.Contains(t, string(listing), module)
		for imported := range strings.Lines(string(listing)) {
			for _, prefix := range banned {
				assert.False(t, strings.HasPrefix(imported, prefix), "%s imports %s", binary, imported)
			}
		}
	}
}
