package journal

import (
	"slices"
	"time"

	"github.com/gpuguard/gpuguard/internal/workload"
)

// Report holds the entries of one pod, and the cause that best explains its latest stop or failure.
type Report struct {
	Pod workload.Pod `json:"pod"`
	// Time is the time of the last entry.
	Time   time.Time `json:"time"`
	Cause  Cause     `json:"cause"`
	Detail Detail    `json:"detail,omitempty"`
	// Inferred is true if Kubernetes did not report the cause, and gpuguard derived
	// it from the state of the node or the pod at the time of the stop.
	Inferred bool `json:"inferred"`
	// Running is true if the pod went on after its last exit, and nothing else has happened to it.
	Running  bool    `json:"running,omitempty"`
	Timeline []Entry `json:"timeline"`
}

// sameStopWindow is the longest time between entries that belong to the same stop of a pod.
// The pod's containers can stop at different times, and Kubernetes can report the cause later.
const sameStopWindow = 5 * time.Minute

// Reports groups entries by pod, and sorts the reports from oldest to newest.
// A pod that was recreated with the same name has a new UID, and gets a separate report.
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
			Inferred: hasInferredCause(decisive),
			Running:  decisive.Kind == KindPodRunning,
			Timeline: timeline,
		})
	}
	slices.SortFunc(reports, func(a, b Report) int { return a.Time.Compare(b.Time) })
	return reports
}

// hasInferredCause reports whether gpuguard derived the entry's cause from the state of the node or the pod.
func hasInferredCause(entry Entry) bool {
	if entry.Cause == CauseProbeFailure {
		return true
	}
	return (entry.Kind == KindStop || entry.Kind == KindExplained) && entry.Cause != CauseUnknown
}

// decisiveEntry returns the entry that best explains the pod's latest stop or failure.
// The timeline must be sorted by time.
func decisiveEntry(timeline []Entry) Entry {
	decisive := Entry{Cause: CauseUnknown}
	// withoutNotices is the entry that would be decisive if the timeline had no notices.
	withoutNotices := decisive
	// noticeHadEffect is true once a process was signalled or a container was stopped while a notice is decisive.
	noticeHadEffect := false
	// noticeCausedExit is true once a container has exited after that.
	noticeCausedExit := false

	for _, entry := range timeline {
		if entry.Kind == KindPodRunning {
			decisive = withoutOwnExit(decisive)
			withoutNotices = withoutOwnExit(withoutNotices)
		}
		noticeIsDecisive := decisive.Kind == KindNotice
		isSignalOrStop := len(entry.Signalled) > 0 || entry.Kind == KindStop
		switch {
		case !noticeIsDecisive:
			noticeHadEffect = false
			noticeCausedExit = false
		case isSignalOrStop:
			noticeHadEffect = true
		}
		if noticeHadEffect && entry.Kind == KindExit {
			noticeCausedExit = true
		}

		endedByItself := entry.Cause == CauseOwnExit || entry.Cause == CauseOOM
		switch {
		case entry.Kind == KindNoticeEnded && noticeIsDecisive && !noticeCausedExit:
			decisive = withoutNotices
		case entry.Cause == "":
			// An entry without a cause explains nothing.
		case noticeIsDecisive && !noticeHadEffect && endedByItself:
			// The pod received a notice that had no effect, and then ended for another reason.
			decisive = entry
		case outranks(entry, decisive):
			decisive = entry
		}

		if entry.Cause != "" && entry.Kind != KindNotice && outranks(entry, withoutNotices) {
			withoutNotices = entry
		}
	}
	return decisive
}

// withoutOwnExit replaces a container's own exit, which has turned out not to be the end of the pod.
func withoutOwnExit(entry Entry) Entry {
	if entry.Cause == CauseOwnExit {
		return Entry{Kind: KindPodRunning, Cause: CauseUnknown}
	}
	return entry
}

// outranks reports whether the later entry replaces the earlier entry as the explanation. It does if its weight is
// at least as high, or if the earlier entry is too old to belong to the same stop. For a notice, the age counts
// from its deadline.
func outranks(later, earlier Entry) bool {
	if weight(later) >= weight(earlier) {
		return true
	}
	return later.Time.Sub(earlier.Time) > sameStopWindow && later.Time.Sub(earlier.Deadline) > sameStopWindow
}

// The weights of entries that belong to the same stop, from the weakest explanation to the strongest.
const (
	// weightNone is for the placeholder that decisiveEntry starts with.
	weightNone = iota
	// weightWeak is for an unknown cause, an exit with no outside cause, and a failure to pull or start.
	weightWeak
	// weightInferred is for a cause that gpuguard derived from the state of the node or the pod.
	weightInferred
	// weightDeletion is below weightReported, because controllers and people delete pods that have already failed.
	weightDeletion
	// weightReported is for all other causes, which Kubernetes, the kernel or a notice reported.
	weightReported
	// weightCloudNotice is the highest, because a cloud's notice leads to the drain and the shutdown that follow it.
	weightCloudNotice
)

var weakCauses = []Cause{CauseUnknown, CauseOwnExit, CauseInterrupted, CauseImageTooLarge, CausePullStalled, CauseStartRefused}

// weight returns how well an entry explains a stop.
func weight(entry Entry) int {
	switch {
	case entry.Kind == "", entry.Kind == KindPodRunning:
		return weightNone
	case slices.Contains(weakCauses, entry.Cause):
		return weightWeak
	case hasInferredCause(entry):
		return weightInferred
	case entry.Cause == CauseDeletion:
		return weightDeletion
	case entry.Detail.isCloud():
		return weightCloudNotice
	default:
		return weightReported
	}
}
