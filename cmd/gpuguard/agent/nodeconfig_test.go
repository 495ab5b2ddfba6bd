package agent

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/internal/eviction"
)

func TestSaveNodeConfigRepairsTheFileAndLeavesAGoodFileAlone(t *testing.T) {
	path := filepath.Join(t.TempDir(), "node.json")
	nodeConfig := eviction.DefaultNodeConfig()
	nodeConfig.KubeletRoot = "/data/kubelet"
	require.NoError(t, os.WriteFile(path, []byte("{damaged"), 0o600))

	require.NoError(t, saveNodeConfig(path, nodeConfig))
	assert.Equal(t, nodeConfig, eviction.LoadNodeConfig(path))

	before, err := os.Stat(path)
	require.NoError(t, err)
	require.NoError(t, saveNodeConfig(path, nodeConfig))
	after, err := os.Stat(path)
	require.NoError(t, err)
	assert.True(t, os.SameFile(before, after))
}
