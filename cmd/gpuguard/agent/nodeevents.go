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

// publishNotices puts each notice on the Node too, since a node may have no pod to show it on.
func (a *agent) publishNotices(ctx context.Context) error {
	changed, err := watchDir(ctx, paths.Notices)
	if err != nil {
		return err
	}
	var known []notice.Notice
	for {
		// A shim logs a notice that cannot be read.
		standing, _ := notice.Store(paths.Notices).ListActive(time.Now())
		for _, event := range noticeEvents(known, standing, time.Now()) {
			a.outbox.add(ctx, event)
		}
		known = standing
		var lapse <-chan time.Time
		if len(standing) > 0 {
			lapse = time.After(cordonPeriod)
		}
		select {
		case <-ctx.Done():
			return nil
		case <-changed:
		case <-lapse:
		}
	}
}

func noticeEvents(before, after []notice.Notice, now time.Time) (events []kubeapi.Event) {
	ended := map[string]notice.Notice{}
	for _, n := range before {
		ended[n.Source] = n
	}
	for _, n := range after {
		earlier, stood := ended[n.Source]
		if delete(ended, n.Source); stood && earlier.Raised.Equal(n.Raised) {
			continue
		}
		message := fmt.Sprintf("Warning from %s: %s", n.Source, n.Reason)
		if !n.IsWarning() {
			message = fmt.Sprintf("Notice from %s, with its deadline at %s: %s", n.Source, n.Deadline.UTC().Format(time.RFC3339), n.Reason)
		}
		// With the time of raising, a restarted agent makes no second Event.
		events = append(events, kubeapi.Event{Time: n.Raised, Warning: true, Reason: "NodeNotice", Message: printable.String(message)})
	}
	for _, n := range before {
		if _, gone := ended[n.Source]; gone {
			events = append(events, kubeapi.Event{Time: now, Reason: "NodeNoticeEnded", Message: printable.String(fmt.Sprintf("No longer in force, from %s: %s", n.Source, n.Reason))})
		}
	}
	return events
}
