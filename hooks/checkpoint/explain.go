package checkpoint

import (
	"strings"

	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/printable"
	"github.com/gpuguard/gpuguard/internal/units"
)

// explain describes a stop that the pod's owner did not ask for. It returns false for any other stop.
// It says "evicted" only if both the node and the API server bear that out.
func (f stopFacts) explain() (journal.Entry, bool) {
	entry := journal.Entry{Kind: journal.KindExplained}
	var parts []string
	switch {
	case f.info.Cause == journal.CauseDisruption:
		parts = []string{"stopped: " + journal.Explain(f.info.Cause, f.info.Detail), f.info.Statement}
	case f.exceedsStorageLimit():
		entry.Cause = journal.CauseStorageLimit
		parts = []string{"evicted: " + entry.Cause.Sentence(), f.diskUsage.ExceededLimit}
	case f.evictedForPressure():
		verdict := "probably evicted: "
		if f.cutShort() {
			verdict = "evicted: "
		}
		parts = append([]string{verdict + journal.Explain(f.pressure.cause())}, f.pressure.readings...)
	case f.evictedAfterPressure():
		entry.Cause = f.recentPressure
		parts = []string{"probably evicted: " + entry.Cause.Sentence() + " shortly before"}
	case f.onlyStorageLimitExplains():
		verdict := "stopped by kubelet with " + units.Seconds(f.grace) + " of grace, as on an eviction"
		parts = append([]string{verdict}, f.info.StorageLimits...)
	default:
		return journal.Entry{}, false
	}

	switch {
	case !f.evicted():
	case f.memoryUsed > 0 && !f.exceedsStorageLimit():
		entry.UsedBytes = f.memoryUsed
		parts = append(parts, "the pod was using "+units.Bytes(entry.UsedBytes)+" of memory")
	case f.diskUsage.Bytes > 0 && f.diskUsage.Complete:
		entry.UsedBytes = f.diskUsage.Bytes
		parts = append(parts, "the pod had written "+units.Bytes(entry.UsedBytes))
	case f.diskUsage.Bytes > 0:
		entry.UsedBytes = f.diskUsage.Bytes
		parts = append(parts, "the pod had written at least "+units.Bytes(entry.UsedBytes))
	}
	entry.Message = printable.String(strings.Join(parts, "; "))
	return entry, true
}
