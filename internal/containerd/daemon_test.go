package containerd

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestHostDirsReadsBothConfigVersions(t *testing.T) {
	path := filepath.Join(t.TempDir(), "config.toml")
	daemon := Daemon{args: []string{"containerd", "-a", "/run/k3s/containerd.sock", "-c", path, "--state", "/run/k3s", ""}}
	assert.Empty(t, daemon.HostDirs())
	for _, plugin := range []string{"io.containerd.grpc.v1.cri", "io.containerd.cri.v1.images"} {
		config := "[plugins.'" + plugin + "'.registry]\r\nconfig_path = '/a:/b'\r\n"
		require.NoError(t, os.WriteFile(path, []byte(config), 0o600))
		assert.Equal(t, []string{"/a", "/b"}, daemon.HostDirs())
	}
}
