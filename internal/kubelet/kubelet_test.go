package kubelet

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestThresholds(t *testing.T) {
	const upstream = "[imagefs.available<15% imagefs.inodesFree<5% memory.available<100Mi nodefs.available<10% nodefs.inodesFree<5%]"
	for name, c := range map[string]struct{ file, dropIn, flags, want string }{
		"none set":                {want: upstream},
		"one drops the defaults":  {file: "evictionHard: {nodefs.available: 5Gi}", want: "[nodefs.available<5Gi]"},
		"unless they are merged":  {file: "mergeDefaultEvictionSettings: true\nevictionHard: {nodefs.available: 20%}", want: strings.Replace(upstream, "10%", "20%", 1)},
		"switched off":            {file: "evictionHard: {nodefs.available: 0%, imagefs.available: 100%}", want: "[]"},
		"soft ones count":         {file: "evictionHard: {}\nevictionSoft: {imagefs.available: 25%}", want: "[imagefs.available<25%]"},
		"a drop-in merges":        {file: "evictionHard: {nodefs.available: 5%}", dropIn: "evictionHard: {imagefs.available: 1G}", want: "[imagefs.available<1GB nodefs.available<5%]"},
		"a flag replaces the map": {file: "evictionHard: {nodefs.available: 5%}", flags: "--eviction-hard=imagefs.available<7%,memory.available<1Gi", want: "[imagefs.available<7% memory.available<1Gi]"},
	} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			require.NoError(t, os.Mkdir(filepath.Join(dir, "d"), 0o755))
			for path, text := range map[string]string{"k.yaml": c.file, "d/1.conf": c.dropIn, "d/1.conf.bak": "evictionHard: {nodefs.available: 99%}"} {
				require.NoError(t, os.WriteFile(filepath.Join(dir, path), []byte(text), 0o600))
			}
			k, err := fromArgs(strings.Fields("--v 2 --config k.yaml --fail-swap-on --config-dir=d "+c.flags), dir)
			require.NoError(t, err)
			assert.Equal(t, c.want, fmt.Sprint(k.Facts.Thresholds))
		})
	}
}

func TestFlags(t *testing.T) {
	k, err := fromArgs(strings.Fields("--root-dir /data --kubeconfig=kubelet.conf --hostname-override=n1 --runtime-request-timeout=15m"), "/etc")
	require.NoError(t, err)
	assert.Equal(t, "/data", k.Facts.KubeletRoot)
	assert.Equal(t, "/etc/kubelet.conf", k.Kubeconfig)
	assert.Equal(t, "n1", k.NodeName)
	assert.Equal(t, 15*time.Minute, k.Facts.RequestTimeout.Duration)
}

func TestAnUnreadableFileLeavesTheDefaults(t *testing.T) {
	k, err := fromArgs([]string{"--config=missing.yaml"}, t.TempDir())
	require.ErrorContains(t, err, "missing.yaml")
	assert.Contains(t, fmt.Sprint(k.Facts.Thresholds), "imagefs.available<15%")
}
