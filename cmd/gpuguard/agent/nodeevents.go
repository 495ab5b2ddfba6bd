package agent

import (
	"context"
	"fmt"
	"time"

	"github.com/gpuguard/gpuguard/hooks/notice"
	"github.com/gpuguard/gpuguard/internal/kubeapi"
	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/internal/printable"
)

// publishNoticeEvents creates an Event on the Node when a notice is raised or ends. The Events
// on pods are not enough, because the node may have no pods.
func (a *agent) publishNoticeEvents(ctx context.Context) {
	changed := watchDir(ctx, paths.Notices)
	var previous []notice.Notice
	for {
		// The error is ignored because the shims log a notice that cannot be read.
		active, _ := notice.Store(paths.Notices).ListActive(time.Now())
		for _, event := range noticeEvents(previous, active, time.Now()) {
			a.outbox.add(ctx, event)
		}
		previous = active

		// A notice expires without any change in the directory, so poll while a notice is active.
		var poll <-chan time.Time
		if len(active) > 0 {
			poll = time.After(noticePollInterval)
		}
		select {
		case <-ctx.Done():
			return
		case <-changed:
		case <-poll:
		}
	}
}

// noticeEvents compares two lists of active notices. It returns an Event for each notice that
// is new or was raised again, and for each notice that has ended.
func noticeEvents(before, after []notice.Notice, now time.Time) (events []kubeapi.Event) {
	// After the second loop, this map has only the notices that have ended.
	unmatched := map[string]notice.Notice{}
	for _, n := range before {
		unmatched[n.Source] = n
	}
	for _, n := range after {
		previous, wasActive := unmatched[n.Source]
		delete(unmatched, n.Source)
		unchanged := wasActive && previous.Raised.Equal(n.Raised)
		if !unchanged {
			events = append(events, noticeRaisedEvent(n))
		}
	}
	for _, n := range before {
		if _, ended := unmatched[n.Source]; ended {
			events = append(events, noticeEndedEvent(n, now))
		}
	}
	return events
}

func noticeRaisedEvent(n notice.Notice) kubeapi.Event {
	message := fmt.Sprintf("Warning from %s: %s", n.Source, n.Reason)
	if !n.IsWarning() {
		deadline := n.Deadline.UTC().Format(time.RFC3339)
		message = fmt.Sprintf("Notice from %s, with its deadline at %s: %s", n.Source, deadline, n.Reason)
	}
	return kubeapi.Event{
		// The Event's name is derived from its time. With the time at which the notice was
		// raised, a restarted agent does not create a duplicate.
		Time:    n.Raised,
		Warning: true,
		Reason:  "NodeNotice",
		Message: printable.String(message),
	}
}

func noticeEndedEvent(n notice.Notice, now time.Time) kubeapi.Event {
	message := fmt.Sprintf("No longer in force, from %s: %s", n.Source, n.Reason)
	return kubeapi.Event{Time: now, Reason: "NodeNoticeEnded", Message: printable.String(message)}
}
