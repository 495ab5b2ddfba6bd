package notice

import (
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestImminent(t *testing.T) {
	now := time.Now()
	for timeLeft, want := range map[time.Duration]bool{
		time.Hour:      false,
		Lead:           true,
		time.Minute:    true,
		-time.Minute:   true,
		-deadlineGrace: false,
	} {
		assert.Equal(t, want, Notice{Deadline: now.Add(timeLeft)}.Imminent(now), timeLeft)
	}
	assert.False(t, Notice{Raised: now}.Imminent(now), "a warning")
}

func TestListReadsVersion1AndReportsADamagedFile(t *testing.T) {
	store := Store(t.TempDir())
	const stored = `{"version":1,"data":{"source":"notify","reason":"spot",` +
		`"raised":"2026-01-02T03:04:05Z","deadline":"2026-01-02T03:05:05Z"}}`
	require.NoError(t, os.WriteFile(store.path("notify"), []byte(stored), 0o600))
	require.NoError(t, os.WriteFile(store.path("damaged"), []byte(stored[:20]), 0o600))

	notices, err := store.List()
	require.ErrorContains(t, err, "damaged.json")
	raised := time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC)
	want := Notice{Source: "notify", Reason: "spot", Raised: raised, Deadline: raised.Add(time.Minute)}
	assert.Equal(t, []Notice{want}, notices)
}
