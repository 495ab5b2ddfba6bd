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

func TestFormat1Opens(t *testing.T) {
	h := Open(t.Context(), "testdata/pulls.json")
	size, _ := h.Size("overlayfs sha256:b sha256:c")
	assert.Equal(t, Size{Bytes: 4096, Inodes: 3, Whole: true, Time: now}, size)
	assert.Equal(t, now, h.LastUsed("sha256:a"))
	assert.Zero(t, h.LastUsed("sha256:unknown"))
	_, allowed := h.CountEviction("job", 2, now)
	assert.False(t, allowed)
}

func TestAStopSaves(t *testing.T) {
	path := filepath.Join(t.TempDir(), "pulls.json")
	h := Open(t.Context(), path)
	h.Used("image", now)
	ctx, stop := context.WithCancel(t.Context())
	stop()
	h.SaveLoop(ctx)
	assert.Equal(t, now, Open(t.Context(), path).LastUsed("image"))
}

func TestAfterDamageEveryImageIsRecent(t *testing.T) {
	for _, text := range []string{"", `{"version":1,"data":{"lay`, `{"version":1,"data":[]}`} {
		path := filepath.Join(t.TempDir(), "pulls.json")
		require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
		before := time.Now()
		assert.False(t, Open(t.Context(), path).LastUsed("any").Before(before))
	}
}

func TestALowerBoundOnlyRises(t *testing.T) {
	h := Open(t.Context(), "")
	for _, step := range []struct {
		size Size
		want int64
	}{{Size{Bytes: 50}, 50}, {Size{Bytes: 20}, 50}, {Size{Bytes: 45, Whole: true}, 45}} {
		h.Measured("layer", step.size)
		size, _ := h.Size("layer")
		assert.Equal(t, step.want, size.Bytes)
	}
}

func TestHandBacksAreBoundedForADay(t *testing.T) {
	h := Open(t.Context(), "")
	var got []bool
	for _, hours := range []time.Duration{0, 1, 2, 23, 25} {
		_, allowed := h.CountEviction("job", 2, now.Add(hours*time.Hour))
		got = append(got, allowed)
	}
	assert.Equal(t, []bool{true, true, false, false, true}, got)
}

func TestTheOldestRecordsGo(t *testing.T) {
	h := Open(t.Context(), "")
	for i := range 3 * maxRecords {
		h.Used(strconv.Itoa(i), now.Add(time.Duration(i)))
	}
	assert.LessOrEqual(t, len(h.snapshot().Images), maxRecords)
	assert.NotZero(t, h.LastUsed(strconv.Itoa(3*maxRecords-1)))
}
