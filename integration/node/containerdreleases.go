package node

import (
	"context"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

// releaseVariable is the environment variable that selects an older containerd. Its value names a directory under
// "compat" in the tool cache. The node runs containerd and containerd's runc shim from that directory.
const releaseVariable = "GPUGUARD_CONTAINERD"

// version2Plugin is the name of the CRI plugin in version 2 of containerd's config format.
const version2Plugin = "io.containerd.grpc.v1.cri"

// version2ConfigTemplate is [containerdConfigTemplate] in version 2 of the config format, which every release reads.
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

// OlderContainerd returns the containerd release that the node starts with, or "" if that is the current release.
func OlderContainerd() string { return os.Getenv(releaseVariable) }

// containerdDir returns the directory of the containerd binary that the node starts with.
func containerdDir() string {
	if release := OlderContainerd(); release != "" {
		return filepath.Join(cacheDir(), "compat", release)
	}
	return filepath.Join(cacheDir(), "bin")
}

// UpgradeContainerd restarts containerd as the current release, without changing its config.
func (n *Node) UpgradeContainerd(ctx context.Context) error {
	n.Containerd.args = []string{filepath.Join(cacheDir(), "bin/containerd")}
	return n.Containerd.Restart(ctx)
}

// ContainerdBinaries returns the paths of the available containerd binaries. The keys are "Debian", "current", and the name of
// each older release that "make test-compat" has put in the tool cache.
func ContainerdBinaries(t *testing.T) map[string]string {
	t.Helper()
	debianContainerd, err := debianProgram("containerd")
	require.NoError(t, err)
	programs := map[string]string{"Debian": debianContainerd, "current": requireTool(t, "bin", "containerd")}
	older, _ := filepath.Glob(cacheDir() + "/compat/*/containerd")
	for _, path := range older {
		release := filepath.Base(filepath.Dir(path))
		programs[release] = path
	}
	return programs
}
