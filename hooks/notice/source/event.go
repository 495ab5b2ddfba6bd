package source

import (
	"strings"
	"time"

	"github.com/gpuguard/gpuguard/hooks/notice"
	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/printable"
)

// overdueTimeLeft is the time that workloads get when an event's deadline has
// already passed but the node is still up.
const overdueTimeLeft = 30 * time.Second

// event is what a source reports. An event with neither deadline nor timeLeft is a warning.
type event struct {
	// id distinguishes a repeat of the same event from a new event.
	id       string
	reason   string
	detail   journal.Detail
	deadline time.Time
	// timeLeft replaces deadline if the source gives no deadline, or a later deadline.
	// It counts from the time at which the event is first seen.
	timeLeft time.Duration
	// lasting is the value for [notice.Notice.Lasting].
	lasting bool
	// approvable is true if the cloud delays the event only because gpuguard is listening.
	approvable bool
}

// earlierEvent returns the event with the earlier deadline, or b if a is nil.
// An event without a deadline counts as the earliest.
func earlierEvent(a, b *event) *event {
	if a == nil || b.deadline.Before(a.deadline) {
		return b
	}
	return a
}

// sameEvent reports whether a and b are equal events, or are both nil.
func sameEvent(a, b *event) bool {
	if a == nil || b == nil {
		return a == b
	}
	return *a == *b
}

// newNotice converts a source's event to a notice. stored is the source's
// notice in the store, or the zero value.
//
// If the event repeats the stored notice, as it does after the agent restarts,
// the result keeps the stored Raised time. Shims identify a notice by Source
// and Raised, so they do not signal their workloads again.
func newNotice(source string, e event, stored notice.Notice, now time.Time) notice.Notice {
	n := notice.Notice{
		Source:   source,
		ID:       sanitize(e.id),
		Reason:   sanitize(e.reason),
		Detail:   e.detail,
		Raised:   now.UTC(),
		Deadline: e.deadline.UTC(),
		Lasting:  e.lasting,
	}
	repeated := stored.Source == source && stored.ID == n.ID
	if repeated {
		n.Raised = stored.Raised
	}

	timeLeft := e.timeLeft
	overdue := !n.IsWarning() && n.Deadline.Before(now) && now.Before(n.ExpiresAt())
	if overdue {
		timeLeft = overdueTimeLeft
	}
	endsEarlier := n.IsWarning() || overdue || now.Add(timeLeft).Before(n.Deadline)
	if timeLeft > 0 && endsEarlier {
		n.Deadline = now.UTC().Add(timeLeft)
		// A repeat must not restart the countdown.
		if repeated && !stored.IsWarning() && stored.Deadline.Before(n.Deadline) {
			n.Deadline = stored.Deadline
		}
	}
	return n
}

// sanitize makes text from a cloud printable and truncates it to fit in a notice.
func sanitize(text string) string {
	text = printable.String(text)
	return strings.ToValidUTF8(text[:min(len(text), notice.MaxReasonLength)], "")
}
