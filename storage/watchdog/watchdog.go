// Package watchdog decides when a pull that was admitted has to end.
package watchdog

import "time"

const (
	// reaction is the time from a look at the disk to the end of containerd's writes, on a busy node.
	reactionTime = 100 * time.Millisecond
	// A speed is taken over at least speedWindow, and stands for speedMemory.
	speedWindow  = 10 * time.Millisecond
	peakLifetime = 2 * time.Second

	minPollInterval = 2 * time.Millisecond
	// MaxPollInterval is the longest time between two looks at the disk.
	MaxPollInterval = 250 * time.Millisecond
)

// What a node's disks are taken to be capable of, in a second, before any speed is seen.
const (
	BytesPerSecond  = 4e9
	InodesPerSecond = 200e3
)

// FreeSpaceMonitor follows one resource of one filesystem: its free bytes, or its free inodes.
type FreeSpaceMonitor struct {
	// Free is the last reading.
	Free int64

	markFree int64
	markTime time.Time
	// last is the speed in the last window, and peak the highest that lasted for two.
	last, peak float64
	peakTime   time.Time
}

// Observe takes a reading.
func (g *FreeSpaceMonitor) Observe(free int64, now time.Time) {
	g.Free = free
	elapsed := now.Sub(g.markTime)
	if elapsed < speedWindow {
		return
	}
	speed := 0.0
	if !g.markTime.IsZero() {
		speed = max(float64(g.markFree-free), 0) / elapsed.Seconds()
	}
	// One fallocate takes gigabytes at once, and says nothing of the next moment.
	if sustained := min(speed, g.last); sustained >= g.peak || now.Sub(g.peakTime) > peakLifetime {
		g.peak, g.peakTime = sustained, now
	}
	g.last, g.markFree, g.markTime = speed, free, now
}

// Limit is the terms on which a pull was admitted, for one resource.
type Limit struct {
	Threshold, Margin int64
	// Headroom is what was to be left over the floor when all was written.
	Headroom int64
}

// CancelLevel returns the level at which the pull is cancelled: far enough above the
// floor to stop at the present speed, but never so far that a pull which keeps
// to its reservation reaches it.
func (g *FreeSpaceMonitor) CancelLevel(limit Limit) int64 {
	stopping := int64(g.peak * reactionTime.Seconds())
	return limit.Threshold + max(limit.Margin/2, min(stopping, limit.Headroom/2))
}

// PollInterval returns how long the line cannot be reached, at twice the present speed or at fastest.
func (g *FreeSpaceMonitor) PollInterval(limit Limit, fastest float64) time.Duration {
	seconds := float64(g.Free-g.CancelLevel(limit)) / max(fastest, 2*g.peak)
	return max(time.Duration(min(seconds, MaxPollInterval.Seconds())*float64(time.Second)), minPollInterval)
}
