package history

import (
	"context"
	"os"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var now = time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC)

func TestOpenReadsFormatVersion1(t *testing.T) {
	h := Open(t.Context(), "testdata/pulls.json")
	size, _ := h.Size("overlayfs sha256:b sha256:c")
	assert.Equal(t, Size{Bytes: 4096, Inodes: 3, Complete: true, Time: now}, size)
	assert.Equal(t, now, h.LastUsed("sha256:a"))
	assert.Zero(t, h.LastUsed("sha256:unknown"))
	_, allowed := h.CountEviction("job", 2, now)
	assert.False(t, allowed)
}

func TestSaveLoopSavesWhenItsContextEnds(t *testing.T) {
	path := filepath.Join(t.TempDir(), "pulls.json")
	h := Open(t.Context(), path)
	h.RecordUse("image", now)
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	h.SaveLoop(ctx)
	assert.Equal(t, now, Open(t.Context(), path).LastUsed("image"))
}

func TestLastUsedIsRecentForEveryImageIfTheFileIsDamaged(t *testing.T) {
	for _, text := range []string{"", `{"version":1,"data":{"lay`, `{"version":1,"data":[]}`} {
		path := filepath.Join(t.TempDir(), "pulls.json")
		require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
		before := time.Now()
		assert.False(t, Open(t.Context(), path).LastUsed("any").Before(before))
	}
}

func TestMeasuredLowersASizeOnlyForAWholeLayer(t *testing.T) {
	h := Open(t.Context(), "")
	steps := []struct {
		size Size
		want int64
	}{
		{size: Size{Bytes: 50}, want: 50},
		{size: Size{Bytes: 20}, want: 50},
		{size: Size{Bytes: 45, Complete: true}, want: 45},
	}
	for _, step := range steps {
		h.RecordSize("layer", step.size)
		size, _ := h.Size("layer")
		assert.Equal(t, step.want, size.Bytes)
	}
}

func TestCountEvictionLimitsEvictionsPerDay(t *testing.T) {
	h := Open(t.Context(), "")
	var got []bool
	for _, hours := range []time.Duration{0, 1, 2, 23, 25} {
		_, allowed := h.CountEviction("job", 2, now.Add(hours*time.Hour))
		got = append(got, allowed)
	}
	assert.Equal(t, []bool{true, true, false, false, true}, got)
}

func TestUsedDeletesTheOldestRecordsOverTheLimit(t *testing.T) {
	h := Open(t.Context(), "")
	for i := range 3 * maxRecords {
		h.RecordUse(strconv.Itoa(i), now.Add(time.Duration(i)))
	}
	assert.LessOrEqual(t, len(h.snapshot().Images), maxRecords)
	assert.NotZero(t, h.LastUsed(strconv.Itoa(3*maxRecords-1)))
}
