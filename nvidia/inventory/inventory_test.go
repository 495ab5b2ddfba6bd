package inventory

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestParse(t *testing.T) {
	gpu, err := parse("Model: \t\t NVIDIA H100\nIRQ:   \t\t 16\nGPU UUID: \t GPU-1234\nBus Location: \t 0000:17:00.0\nDevice Minor: \t 3\n")
	require.NoError(t, err)
	assert.Equal(t, GPU{UUID: "GPU-1234", Minor: 3}, gpu)

	gpu, err = parse("Device Minor: 0\n")
	require.NoError(t, err, "the driver may not have the UUID yet")
	assert.Empty(t, gpu.UUID)

	for _, text := range []string{"GPU UUID: GPU-1\n", "Device Minor: 255\n"} {
		_, err = parse(text)
		assert.Error(t, err, text)
	}
}

func TestAHostWithNoDriverHasNoGPUs(t *testing.T) {
	gpus, err := Read(filepath.Join(t.TempDir(), "absent"))
	require.NoError(t, err)
	assert.Empty(t, gpus)
}
