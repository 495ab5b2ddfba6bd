package shim

import (
	"errors"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/internal/workload"
)

func TestIsNewRefusalSuppressesRepeatsWithinTheInterval(t *testing.T) {
	dir := t.TempDir() + "/refusals"
	sandbox := workload.Container{Pod: workload.Pod{UID: "a"}}
	refusal := errors.New("typo")

	assert.True(t, isNewRefusal(dir, sandbox, refusal))
	assert.False(t, isNewRefusal(dir, workload.Container{ID: "the next sandbox", Pod: sandbox.Pod}, refusal))
	assert.True(t, isNewRefusal(dir, sandbox, errors.New("another")))
	assert.True(t, isNewRefusal(dir, workload.Container{Pod: workload.Pod{UID: "b"}}, refusal))

	markers, _ := filepath.Glob(dir + "/*")
	for _, marker := range markers {
		require.NoError(t, os.Chtimes(marker, time.Time{}, time.Now().Add(-2*refusalInterval)))
	}
	assert.True(t, isNewRefusal(dir, sandbox, refusal))
	markers, _ = filepath.Glob(dir + "/*")
	assert.Len(t, markers, 1)
}
