package watchdog

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const gb = 1_000_000_000

var start = time.Unix(1e9, 0)

// fill writes at a speed until the gauge says stop and a reaction's time longer, or until
// the writer has had its fill. It returns what is then free.
func fill(limit Limit, free, total int64, speed float64) (left int64, cancelled bool) {
	var gauge FreeSpaceMonitor
	level := func(at time.Duration) int64 { return free - min(int64(speed*at.Seconds()), total) }
	for at := time.Duration(0); level(at) > free-total; at += gauge.PollInterval(limit, BytesPerSecond) {
		if gauge.Observe(level(at), start.Add(at)); gauge.Free < gauge.CancelLevel(limit) {
			return level(at + reactionTime/2), true
		}
	}
	return free - total, false
}

func TestARunawayIsStoppedAboveTheFloorAtAnySpeed(t *testing.T) {
	limit := Limit{Threshold: 15 * gb, Margin: gb / 10, Headroom: 10 * gb}
	for _, speed := range []float64{50e6, 500e6, 3e9, 12e9} {
		left, cancelled := fill(limit, 40*gb, 40*gb, speed)
		require.True(t, cancelled)
		assert.Greater(t, left, limit.Threshold, "at %g", speed)
		assert.Less(t, left, limit.Threshold+gb, "at %g", speed)
	}
}

func TestAPullThatKeepsToItsReservationIsNeverStopped(t *testing.T) {
	limit := Limit{Threshold: 15 * gb, Margin: gb / 10, Headroom: gb / 10}
	for _, speed := range []float64{50e6, 12e9} {
		_, cancelled := fill(limit, 40*gb, 25*gb-limit.Margin, speed)
		assert.False(t, cancelled, "at %g", speed)
	}
}

func TestOneLargeAllocationIsNoSpeed(t *testing.T) {
	var gauge FreeSpaceMonitor
	for i, free := range []int64{50 * gb, 50 * gb, 20 * gb, 20 * gb} {
		gauge.Observe(free, start.Add(time.Duration(i)*speedWindow))
		assert.EqualValues(t, 15*gb, gauge.CancelLevel(Limit{Threshold: 15 * gb, Headroom: 30 * gb}))
	}
}

func TestProgress(t *testing.T) {
	progress := Start(Phase{Left: 1000e6}, Phase{Left: 1500e6}, start)
	_, known := progress.TimeLeft()
	assert.False(t, known)

	progress.Observe(Phase{Done: 100e6, Left: 900e6}, Phase{Left: 1500e6}, start.Add(10*time.Second))
	left, _ := progress.TimeLeft()
	assert.Equal(t, 100*time.Second, left, "90 s of download, and 10 s of unpacking")
	assert.False(t, progress.Stalled(time.Minute), "however long ago that was seen")

	progress.Observe(progress.Download, progress.Unpack, start.Add(70*time.Second))
	assert.True(t, progress.Stalled(time.Minute))
	assert.False(t, progress.Stalled(0))
}
