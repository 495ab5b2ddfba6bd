// Package clock has the time functions that the standard library lacks.
package clock

import (
	"context"
	"time"
)

// Sleep reports whether ctx has yet to end.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}
