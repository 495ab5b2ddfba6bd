package statefile

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestSaveAndLoadUseVersionedJSON(t *testing.T) {
	path := filepath.Join(t.TempDir(), "new", "state.json")
	require.NoError(t, Save(path, []int{1}))
	stored, err := os.ReadFile(path)
	require.NoError(t, err)
	assert.JSONEq(t, `{"version": 1, "data": [1]}`, string(stored))
	value, err := Load[[]int](path)
	require.NoError(t, err)
	assert.Equal(t, []int{1}, value)

	require.NoError(t, Write(path, []byte(`{"version": 2, "data": [1]}`)))
	_, err = Load[[]int](path)
	require.ErrorContains(t, err, "format version 2")
}
