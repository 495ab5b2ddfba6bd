package inventory

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestReadGPUs(t *testing.T) {
	dir := t.TempDir()
	for busID, information := range map[string]string{
		"0000:17:00.0": "Model: \t\t NVIDIA H100\nGPU UUID: \t GPU-1234\nBus Location: \t 0000:17:00.0\nDevice Minor: \t 3\n",
		"0000:16:00.0": "Device Minor: \t 1\nGPU Excluded:\t Yes\n",
		"0000:18:00.0": "",
		"0000:19:00.0": "GPU UUID: GPU-5678\nDevice Minor: 255\n",
		"0000:1a:00.0": "Device Minor: 0\n",
	} {
		require.NoError(t, os.Mkdir(filepath.Join(dir, busID), 0o755))
		require.NoError(t, os.WriteFile(filepath.Join(dir, busID, "information"), []byte(information), 0o600))
	}
	gpus, err := ReadGPUs(dir)
	require.NoError(t, err)
	assert.Equal(t, []GPU{{UUID: "GPU-1234", BusID: "0000:17:00.0", Minor: 3}, {BusID: "0000:1a:00.0"}}, gpus)
}

func TestReadGPUsReturnsNoGPUsWithoutADriver(t *testing.T) {
	gpus, err := ReadGPUs(filepath.Join(t.TempDir(), "absent"))
	require.NoError(t, err)
	assert.Empty(t, gpus)
}
