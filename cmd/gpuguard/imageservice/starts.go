package imageservice

import (
	"context"
	"os"
	"slices"
	"time"

	"github.com/containerd/log"

	"github.com/gpuguard/gpuguard/internal/statefile"
)

// After maxCrashes within crashPeriod, the gate takes its own logic for the cause. The
// period allows for a crash that comes with each of kubelet's retries, as those slow down.
const (
	maxCrashes  = 5
	crashPeriod = 10 * time.Minute
)

// startLog is the file of the gate's starts. A stop in good order removes it, so each one in it ended in a crash.
type startLog string

// note adds this start, and reports whether the gate keeps crashing.
func (l startLog) note(ctx context.Context) (crashing bool) {
	// A damaged file counts as an empty one.
	starts, _ := statefile.Load[[]time.Time](string(l))
	starts = slices.DeleteFunc(starts, func(start time.Time) bool { return time.Since(start) > crashPeriod })
	if err := statefile.Save(string(l), append(starts[max(len(starts)-maxCrashes, 0):], time.Now())); err != nil {
		log.G(ctx).WithError(err).Warn("cannot count the gate's crashes")
	}
	return len(starts) >= maxCrashes
}

func (l startLog) clear(ctx context.Context) {
	if err := os.RemoveAll(string(l)); err != nil {
		log.G(ctx).WithError(err).Warn("this stop will count as a crash")
	}
}
