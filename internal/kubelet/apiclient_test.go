package kubelet

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAPIClientCacheMakesANewClientOnlyAfterKubeletRestarts(t *testing.T) {
	const kubeconfig = `{
		"apiVersion": "v1", "kind": "Config", "current-context": "test",
		"clusters": [{"name": "test", "cluster": {"server": "https://127.0.0.1:1"}}],
		"contexts": [{"name": "test", "context": {"cluster": "test"}}]}`
	var cache APIClientCache
	_, err := cache.Get(Kubelet{})
	require.ErrorIs(t, err, ErrNoKubeconfig)

	running := Kubelet{Kubeconfig: filepath.Join(t.TempDir(), "kubeconfig"), NodeName: "node", Process: "/proc/10"}
	_, err = cache.Get(running)
	require.Error(t, err, "kubelet has not written the file yet")

	require.NoError(t, os.WriteFile(running.Kubeconfig, []byte(kubeconfig), 0o600))
	first, err := cache.Get(running)
	require.NoError(t, err)
	second, err := cache.Get(running)
	require.NoError(t, err)
	assert.Same(t, first, second)

	running.Process = "/proc/11"
	afterRestart, err := cache.Get(running)
	require.NoError(t, err)
	assert.NotSame(t, first, afterRestart)
}
