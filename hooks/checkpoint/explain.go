package checkpoint

import (
	"strings"
	"time"

	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/printable"
	"github.com/gpuguard/gpuguard/internal/units"
)

// stopContext is all that is known of a stop while the container still has a log.
type stopContext struct {
	holdInputs

	stopInfo  PodStopInfo
	podGrace  time.Duration
	hadNotice bool
	usage     PodUsage
}

// cutShort reports whether kubelet, of its own accord, gives less time than the pod asks for.
func (s stopContext) cutShort() bool {
	return s.deletion == DeletionNotRequested && s.grace <= evictionGrace && s.grace < s.podGrace
}

func (s stopContext) concernsDisk() bool {
	return s.evicted() && !s.pressure.memory && (s.pressure.disk || s.cutShort() && !s.hadNotice)
}

// explain words a stop that the pod's owner did not ask for. It claims an
// eviction only where both the node and the API server bear that out.
func (s stopContext) explain() (entry journal.Entry, worthIt bool) {
	var parts []string
	switch cause, detail := s.pressure.cause(); {
	case s.stopInfo.Cause == journal.CauseDisruption:
		parts = []string{"stopped: " + journal.Explain(s.stopInfo.Cause, s.stopInfo.Detail), s.stopInfo.Statement}
	case s.evicted() && cause != journal.CauseUnknown:
		verdict := "probably evicted: "
		if s.cutShort() {
			verdict = "evicted: "
		}
		parts = append([]string{verdict + journal.Explain(cause, detail)}, s.pressure.readings...)
	case s.concernsDisk():
		parts = append([]string{"stopped by kubelet with " + units.Seconds(s.grace) + " of grace, as on an eviction"}, s.stopInfo.StorageLimits...)
	default:
		return entry, false
	}
	if s.usage.Bytes > 0 && s.evicted() {
		parts = append(parts, s.describeUsage())
		entry.UsedBytes = s.usage.Bytes
	}
	entry.Kind, entry.Message = journal.KindExplained, printable.String(strings.Join(parts, "; "))
	return entry, true
}

func (s stopContext) describeUsage() string {
	amount := units.Bytes(s.usage.Bytes)
	switch {
	case s.pressure.memory:
		return "the pod was using " + amount + " of memory"
	case s.usage.Partial:
		return "the pod had written at least " + amount
	default:
		return "the pod had written " + amount
	}
}
