package watchdog

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const gb = 1_000_000_000

var start = time.Unix(1e9, 0)

// simulatePull simulates a pull that writes total bytes at a constant speed, while a monitor polls the free space.
// If the monitor cancels the pull, the writes continue for half of reactionTime. It returns the free space at the end.
func simulatePull(limit Limit, free, total int64, speed float64) (left int64, cancelled bool) {
	freeAt := func(elapsed time.Duration) int64 {
		return free - min(int64(speed*elapsed.Seconds()), total)
	}

	var monitor FreeSpaceMonitor
	var elapsed time.Duration
	for freeAt(elapsed) > free-total {
		monitor.Observe(freeAt(elapsed), start.Add(elapsed))
		if monitor.Free < monitor.CancelLevel(limit) {
			return freeAt(elapsed + reactionTime/2), true
		}
		elapsed += monitor.PollInterval(limit, BytesPerSecond)
	}
	return free - total, false
}

func TestMonitorStopsAnOversizedPullAboveTheThresholdAtAnySpeed(t *testing.T) {
	limit := Limit{Threshold: 15 * gb, Margin: gb / 10, Headroom: 10 * gb}
	for _, speed := range []float64{50e6, 500e6, 3e9, 12e9} {
		left, cancelled := simulatePull(limit, 40*gb, 40*gb, speed)
		require.True(t, cancelled)
		assert.Greater(t, left, limit.Threshold, "at %g bytes per second", speed)
		assert.Less(t, left, limit.Threshold+gb, "at %g bytes per second", speed)
	}
}

func TestMonitorNeverStopsAPullWithinItsReservation(t *testing.T) {
	limit := Limit{Threshold: 15 * gb, Margin: gb / 10, Headroom: gb / 10}
	for _, speed := range []float64{50e6, 12e9} {
		_, cancelled := simulatePull(limit, 40*gb, 25*gb-limit.Margin, speed)
		assert.False(t, cancelled, "at %g bytes per second", speed)
	}
}

func TestCancelLevelIgnoresASingleLargeAllocation(t *testing.T) {
	var monitor FreeSpaceMonitor
	for i, free := range []int64{50 * gb, 50 * gb, 20 * gb, 20 * gb} {
		monitor.Observe(free, start.Add(time.Duration(i)*speedWindow))
		assert.EqualValues(t, 15*gb, monitor.CancelLevel(Limit{Threshold: 15 * gb, Headroom: 30 * gb}))
	}
}

func TestProgressEstimatesTimeLeftAndDetectsAStall(t *testing.T) {
	progress := Start(Phase{Left: 1000e6}, Phase{Left: 1500e6}, start)
	_, known := progress.TimeLeft()
	assert.False(t, known)

	progress.Observe(Phase{Done: 100e6, Left: 900e6}, Phase{Left: 1500e6}, start.Add(10*time.Second))
	left, _ := progress.TimeLeft()
	assert.Equal(t, 100*time.Second, left, "90 s of download, and 10 s of unpacking")
	assert.False(t, progress.Stalled(time.Minute), "the time since the last observation does not count")

	progress.Observe(progress.Download, progress.Unpack, start.Add(70*time.Second))
	assert.True(t, progress.Stalled(time.Minute))
	assert.False(t, progress.Stalled(0))
}
