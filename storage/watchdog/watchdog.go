// Package watchdog decides when an admitted pull must be cancelled: because free space is about to fall
// below the eviction threshold, or because the pull has stalled. The caller supplies all measurements.
package watchdog

import "time"

const (
	// reactionTime is the time from a reading of the free space until containerd stops writing, on a busy node.
	reactionTime = 100 * time.Millisecond
	// speedWindow is the shortest time over which a write speed is calculated.
	speedWindow = 10 * time.Millisecond
	// peakLifetime is the time after which a peak speed is replaced by a lower speed.
	peakLifetime = 2 * time.Second

	minPollInterval = 2 * time.Millisecond
	// MaxPollInterval is the longest time between two readings of the free space.
	MaxPollInterval = 250 * time.Millisecond
)

// The speeds that a node's disks are assumed to be capable of, even if no such speed has been measured.
const (
	BytesPerSecond  = 4e9
	InodesPerSecond = 200e3
)

// FreeSpaceMonitor tracks either the free bytes or the free inodes of one filesystem, and how fast they decrease.
// The zero value is ready to use. It is not safe for concurrent use.
type FreeSpaceMonitor struct {
	// Free is the last reading.
	Free int64

	// windowStart is the time at which the current speed window began, and windowStartFree is the reading at that time.
	windowStart     time.Time
	windowStartFree int64
	// lastSpeed is the speed in the previous window.
	lastSpeed float64
	// peakSpeed is the highest recent speed that lasted for two windows in a row, and peakTime is when it was measured.
	peakSpeed float64
	peakTime  time.Time
}

// Observe records a reading of the free space.
func (m *FreeSpaceMonitor) Observe(free int64, now time.Time) {
	m.Free = free
	elapsed := now.Sub(m.windowStart)
	if elapsed < speedWindow {
		return
	}

	speed := 0.0
	if !m.windowStart.IsZero() {
		speed = max(float64(m.windowStartFree-free), 0) / elapsed.Seconds()
	}
	// A speed must last for two windows. A single fallocate call can take gigabytes at once, and does
	// not predict further writes.
	sustained := min(speed, m.lastSpeed)
	peakExpired := now.Sub(m.peakTime) > peakLifetime
	if sustained >= m.peakSpeed || peakExpired {
		m.peakSpeed = sustained
		m.peakTime = now
	}

	m.lastSpeed = speed
	m.windowStart = now
	m.windowStartFree = free
}

// Limit has the figures with which a pull was admitted, for either the bytes or the inodes of one filesystem.
type Limit struct {
	// Threshold is the eviction threshold.
	Threshold int64
	// Margin is the free space that admission keeps above the threshold.
	Margin int64
	// Headroom is the free space that is expected above the threshold when all reservations are written.
	Headroom int64
}

// CancelLevel returns the free space below which a pull must be cancelled. The level is far enough above the
// eviction threshold for containerd to stop in time at the current speed, and at least half the margin above it.
// The speed raises it by at most half the headroom, so that a pull that stays within its reservation does not reach it.
func (m *FreeSpaceMonitor) CancelLevel(limit Limit) int64 {
	writtenWhileStopping := int64(m.peakSpeed * reactionTime.Seconds())
	return limit.Threshold + max(limit.Margin/2, min(writtenWhileStopping, limit.Headroom/2))
}

// PollInterval returns the time to wait before the next reading. That is the time in which the free space could
// fall to the cancel level, at assumedSpeed or at twice the current speed, whichever is higher.
// The result is between minPollInterval and [MaxPollInterval].
func (m *FreeSpaceMonitor) PollInterval(limit Limit, assumedSpeed float64) time.Duration {
	speed := max(assumedSpeed, 2*m.peakSpeed)
	seconds := float64(m.Free-m.CancelLevel(limit)) / speed
	seconds = min(seconds, MaxPollInterval.Seconds())
	return max(time.Duration(seconds*float64(time.Second)), minPollInterval)
}
