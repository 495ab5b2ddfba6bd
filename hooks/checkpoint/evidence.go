package checkpoint

import (
	"time"

	"github.com/gpuguard/gpuguard/hooks/notice"
	"github.com/gpuguard/gpuguard/internal/eviction"
	"github.com/gpuguard/gpuguard/internal/journal"
)

// evidence is the node's own sign of an eviction. Kubelet publishes its reason only after it has killed the pod.
type evidence struct {
	disk, memory bool
	// inodes is true if the disk lacks inodes, and not bytes.
	inodes   bool
	readings []string
}

// weigh cites the first memory observation and the first disk observation that are below their thresholds.
func weigh(observations []eviction.Observation) evidence {
	var e evidence
	for _, o := range observations {
		isMemory := o.Resource == eviction.ResourceMemory
		switch {
		case !o.BelowThreshold():
		case isMemory && !e.memory:
			e.memory = true
			e.readings = append(e.readings, o.String())
		case !isMemory && !e.disk:
			e.disk = true
			e.inodes = o.Resource == eviction.ResourceInodes
			e.readings = append(e.readings, o.String())
		}
	}
	return e
}

func (e evidence) cause() (journal.Cause, journal.Detail) {
	switch {
	case e.memory:
		return journal.CauseMemoryPressure, ""
	case e.inodes:
		return journal.CauseDiskPressure, journal.DetailInodes
	case e.disk:
		return journal.CauseDiskPressure, ""
	default:
		return journal.CauseUnknown, ""
	}
}

// recentPressure returns the cause that a standing warning about the node's memory or disk suggests, or "".
func recentPressure(notices []notice.Notice, now time.Time) (cause journal.Cause) {
	for _, n := range notices {
		switch {
		case !now.Before(n.ExpiresAt()):
		case n.Source == notice.SourceMemory:
			return journal.CauseMemoryPressure
		case n.Source == notice.SourceDisk:
			cause = journal.CauseDiskPressure
		}
	}
	return cause
}
