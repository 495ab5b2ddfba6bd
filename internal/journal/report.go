package journal

import (
	"slices"
	"time"

	"github.com/gpuguard/gpuguard/internal/workload"
)

// Report is the story of one pod.
type Report struct {
	Pod workload.Pod `json:"pod"`
	// Time is that of the last entry.
	Time   time.Time `json:"time"`
	Cause  Cause     `json:"cause"`
	Detail Detail    `json:"detail,omitempty"`
	// Inferred is set when the cause rests on the state of the node or the pod at
	// the time of the stop, and Kubernetes has not stated one.
	Inferred bool    `json:"inferred"`
	Timeline []Entry `json:"timeline"`
}

// sameStopWindow is how far apart the stops of a pod's containers, and Kubernetes'
// word on them, can lie and still be taken for one event.
const sameStopWindow = 5 * time.Minute

// Reports groups entries by pod, the most recent last. A pod that was made
// again under the same name gets a report of its own.
func Reports(entries []Entry) []Report {
	timelines := map[workload.Pod][]Entry{}
	for _, entry := range entries {
		timelines[entry.Pod] = append(timelines[entry.Pod], entry)
	}
	reports := make([]Report, 0, len(timelines))
	for pod, timeline := range timelines {
		slices.SortStableFunc(timeline, func(a, b Entry) int { return a.Time.Compare(b.Time) })
		decisive := decisiveEntry(timeline)
		reports = append(reports, Report{
			Pod:      pod,
			Time:     timeline[len(timeline)-1].Time,
			Cause:    decisive.Cause,
			Detail:   decisive.Detail,
			Inferred: decisive.Kind == KindStop && decisive.Cause != CauseUnknown || decisive.Cause == CauseProbeFailure,
			Timeline: timeline,
		})
	}
	slices.SortFunc(reports, func(a, b Report) int { return a.Time.Compare(b.Time) })
	return reports
}

// decisiveEntry picks the entry that best explains the pod's latest trouble.
func decisiveEntry(timeline []Entry) Entry {
	decisive := Entry{Cause: CauseUnknown}
	// unnoticed is what would be decisive had no notice come.
	unnoticed := decisive
	// acted is set once a notice has done more than reach the pod, and fatal once a container has then exited.
	acted, fatal := false, false
	for _, entry := range timeline {
		onNotice := decisive.Kind == KindNotice
		acted = onNotice && (acted || len(entry.Signalled) > 0 || entry.Kind == KindStop)
		fatal = acted && (fatal || entry.Kind == KindExit)
		switch {
		case entry.Kind == KindNoticeEnded && onNotice && !fatal:
			decisive = unnoticed
		case entry.Cause == "":
		// A pod that has only heard of a notice can end for a reason of its own.
		case onNotice && !acted && (entry.Cause == CauseOwnExit || entry.Cause == CauseOOM), outranks(entry, decisive):
			decisive = entry
		}
		if entry.Cause != "" && entry.Kind != KindNotice && outranks(entry, unnoticed) {
			unnoticed = entry
		}
	}
	return decisive
}

// outranks counts a notice's age from its deadline.
func outranks(later, earlier Entry) bool {
	return weight(later) >= weight(earlier) || later.Time.Sub(earlier.Time) > sameStopWindow && later.Time.Sub(earlier.Deadline) > sameStopWindow
}

// weight ranks explanations that lie close in time. Deletion ranks low
// because controllers and people delete pods that have already failed, and a
// cloud's notice high because a drain and a shutdown follow from it.
func weight(entry Entry) int {
	switch {
	case entry.Kind == "":
		return 0
	case entry.Cause == CauseUnknown, entry.Cause == CauseOwnExit, entry.Cause == CauseImageTooLarge, entry.Cause == CausePullStalled, entry.Cause == CauseStartRefused:
		return 1
	case entry.Kind == KindStop, entry.Cause == CauseProbeFailure:
		return 2
	case entry.Cause == CauseDeletion:
		return 3
	case entry.Detail.isCloud():
		return 5
	default:
		return 4
	}
}
