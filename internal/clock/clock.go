// Package clock has the time functions that the standard library lacks.
package clock

import (
	"context"
	"time"

	"golang.org/x/sys/unix"
)

// Sleep waits for the duration. It returns false if ctx is done first.
func Sleep(ctx context.Context, duration time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(duration):
		return true
	}
}

// Uptime returns the time since the machine booted.
func Uptime() time.Duration {
	var uptime unix.Timespec
	// The call fails only for an unknown clock.
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &uptime)
	return time.Duration(uptime.Nano())
}
