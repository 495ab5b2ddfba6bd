package checkpoint

import (
	"slices"

	"github.com/gpuguard/gpuguard/internal/eviction"
	"github.com/gpuguard/gpuguard/internal/journal"
)

// maxFullMargin caps the 1% of a disk at which it counts as about to fill.
const maxFullMargin = 1 << 30

// evidence is the node's own sign of an eviction. Kubelet publishes its reason
// only after the kill.
type evidence struct {
	disk, memory bool
	// inodes is set where the disk lacks those, and not bytes.
	inodes bool
	// diskFull means that a longer hold would harm every pod.
	diskFull bool
	readings []string
}

func gatherEvidence(nodeConfig eviction.NodeConfig) evidence {
	return weigh(slices.Concat(eviction.ObserveMemory(nodeConfig), eviction.ObserveDisks(nodeConfig)))
}

// weigh cites the first memory observation and the first disk observation that are below their thresholds.
func weigh(observations []eviction.Observation) evidence {
	var e evidence
	for _, g := range observations {
		e.diskFull = e.diskFull || g.Resource == eviction.ResourceBytes && g.Available < min(g.Capacity/100, maxFullMargin)
		switch {
		case g.BelowThreshold() && g.Resource == eviction.ResourceMemory && !e.memory:
			e.memory, e.readings = true, append(e.readings, g.String())
		case g.BelowThreshold() && g.Resource != eviction.ResourceMemory && !e.disk:
			e.disk, e.inodes, e.readings = true, g.Resource == eviction.ResourceInodes, append(e.readings, g.String())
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
