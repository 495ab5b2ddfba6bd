package node

import (
	"context"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

// releaseVariable names a directory under the cache's "compat", whose
// containerd and stock shim the node then runs in place of the current ones.
const releaseVariable = "GPUGUARD_CONTAINERD"

const version2Plugin = "io.containerd.grpc.v1.cri"

// version2ConfigTemplate is [containerdConfigTemplate] in the form that every release reads.
const version2ConfigTemplate = `version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.nri.v1.nri"]

[plugins."io.containerd.image-verifier.v1.bindir"]
bin_dir = "` + VerifierDir + `"

[plugins."` + version2Plugin + `"]
sandbox_image = %q
registry = { config_path = "/etc/containerd/certs.d" }
restrict_oom_score_adj = true
disable_apparmor = true
enable_cdi = true
cni = { bin_dir = %q }

[plugins."` + version2Plugin + `".containerd]
default_runtime_name = %q
`

// OlderContainerd returns the release that the node runs, unless that is the current one.
func OlderContainerd() string { return os.Getenv(releaseVariable) }

func containerdDir() string {
	if release := OlderContainerd(); release != "" {
		return filepath.Join(cacheDir(), "compat", release)
	}
	return filepath.Join(cacheDir(), "bin")
}

// UpgradeContainerd restarts the daemon as the current release, with the settings that it had.
func (n *Node) UpgradeContainerd(ctx context.Context) error {
	n.Containerd.args = []string{filepath.Join(cacheDir(), "bin/containerd")}
	return n.Containerd.Restart(ctx)
}

// Containerds returns releases of the daemon by their names: Debian's, those of "make test-compat", and the node's own.
func Containerds(t *testing.T) map[string]string {
	t.Helper()
	debians, err := debianProgram("containerd")
	require.NoError(t, err)
	programs := map[string]string{"Debian": debians, "current": requireTool(t, "bin", "containerd")}
	older, _ := filepath.Glob(cacheDir() + "/compat/*/containerd")
	for _, path := range older {
		programs[filepath.Base(filepath.Dir(path))] = path
	}
	return programs
}
