package imageservice

import (
	"context"
	"os"
	"slices"
	"time"

	"github.com/containerd/log"

	"github.com/gpuguard/gpuguard/internal/statefile"
)

// After maxCrashes crashes within crashPeriod, the gate assumes that its own logic is the cause, and
// only forwards calls. The period is long enough to cover a crash on each of kubelet's retries of
// a pull, although kubelet backs off between the retries.
const (
	maxCrashes  = 5
	crashPeriod = 10 * time.Minute
)

// startLog is the path of a file that lists the times at which the gate started. A clean stop
// removes the file, so each earlier start in the file ended in a crash.
type startLog string

// record adds the current start to the file, and reports whether the gate keeps crashing.
func (l startLog) record(ctx context.Context) (crashing bool) {
	// A damaged file counts as an empty file.
	starts, _ := statefile.Load[[]time.Time](string(l))
	starts = slices.DeleteFunc(starts, func(start time.Time) bool { return time.Since(start) > crashPeriod })
	latest := starts[max(len(starts)-maxCrashes, 0):]
	if err := statefile.Save(string(l), append(latest, time.Now())); err != nil {
		log.G(ctx).WithError(err).Warn("cannot count the gate's crashes")
	}
	return len(starts) >= maxCrashes
}

func (l startLog) clear(ctx context.Context) {
	if err := os.RemoveAll(string(l)); err != nil {
		log.G(ctx).WithError(err).Warn("cannot remove the start log; this stop will count as a crash")
	}
}
