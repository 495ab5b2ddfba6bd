package shim

import (
	"testing"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestEditJSONKeepsUnknownFieldsOfAnUnchangedSpec(t *testing.T) {
	original := []byte(`{"ociVersion": "1.9.0", "fromTheFuture": true}`)
	result, changed, err := editJSON(original, func(*specs.Spec) {})
	require.NoError(t, err)
	assert.False(t, changed)
	assert.Equal(t, original, result)

	result, changed, err = editJSON(original, func(spec *specs.Spec) { spec.Hostname = "edited" })
	require.NoError(t, err)
	assert.True(t, changed)
	assert.Contains(t, string(result), "edited")
}
