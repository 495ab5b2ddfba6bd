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

func TestARefusalIsRecordedOnceInAWhile(t *testing.T) {
	dir, pod, typo := t.TempDir()+"/refusals", workload.Container{Pod: workload.Pod{UID: "a"}}, errors.New("typo")
	assert.True(t, isNewRefusal(dir, pod, typo))
	assert.False(t, isNewRefusal(dir, workload.Container{ID: "the next sandbox", Pod: pod.Pod}, typo))
	assert.True(t, isNewRefusal(dir, pod, errors.New("another")))
	assert.True(t, isNewRefusal(dir, workload.Container{Pod: workload.Pod{UID: "b"}}, typo))

	marks, _ := filepath.Glob(dir + "/*")
	for _, mark := range marks {
		require.NoError(t, os.Chtimes(mark, time.Time{}, time.Now().Add(-2*refusalInterval)))
	}
	assert.True(t, isNewRefusal(dir, pod, typo))
	marks, _ = filepath.Glob(dir + "/*")
	assert.Len(t, marks, 1)
}
