package sequence

import (
	"slices"
	"syscall"
	"time"

	"github.com/gpuguard/gpuguard/hooks/notice"
)

// This file decides which notices a container acts on.

const (
	// leadMargin is added to a workload's timeout, to give the time before a deadline at which the workload is signalled.
	leadMargin = time.Minute
	// lateLeadMargin replaces leadMargin for a container that started when the notice was already due.
	lateLeadMargin = 2 * time.Second
	// minLateRun is how long such a container must have run by then to have something to save.
	minLateRun = 10 * time.Second
)

// noticeStage is a notice before or after it has become imminent. A workload with a long timeout
// is signalled early. If it had no handler then, the machine tries again when the notice is imminent.
type noticeStage struct {
	key      notice.Key
	imminent bool
}

func stageOf(n notice.Notice, now time.Time) noticeStage {
	return noticeStage{key: n.Key(), imminent: n.Imminent(now)}
}

// lead returns how long before a notice's deadline the container is signalled.
func (c *Container) lead() time.Duration { return max(notice.Lead, c.Timeout()+leadMargin) }

// noticesAtStart returns the warnings and the notices that are already due for a container that starts now.
func (m *Machine) noticesAtStart(now time.Time, c *Container) map[notice.Key]bool {
	keys := map[notice.Key]bool{}
	for _, n := range m.node.Notices {
		keys[n.Key()] = n.IsWarning() || !now.Before(n.ActAt(c.lead()))
	}
	return keys
}

// signalTime returns the time at which the container is signalled for a notice, or false if it is never signalled.
//
// A container that started when the notice was due has nothing to save yet, and may be the restart of a
// workload that has just saved. It is signalled only once, as late as its timeout allows. A container that
// starts near that time or later is not signalled, so that a restart policy cannot cause a loop of start, signal and exit.
func (c *Container) signalTime(n notice.Notice) (time.Time, bool) {
	if !c.noticesAtStart[n.Key()] {
		return n.ActAt(c.lead()), true
	}
	at := n.ActAt(min(notice.Lead, c.Timeout()+lateLeadMargin))
	return at, at.Sub(c.startedAt) >= minLateRun
}

// dueNotices returns the notices for which the container is to save, with the earliest deadline first and warnings last.
func (m *Machine) dueNotices(now time.Time, c *Container) []notice.Notice {
	var due, warnings []notice.Notice
	if m.rehearsal != nil && !c.startedAt.After(m.rehearsal.Raised) {
		due = append(due, *m.rehearsal)
	}
	for _, n := range m.node.Notices {
		if n.IsWarning() {
			if c.options.Policy.OnWarning && !c.noticesAtStart[n.Key()] && now.Before(n.ExpiresAt()) {
				warnings = append(warnings, n)
			}
			continue
		}
		at, signalled := c.signalTime(n)
		if c.options.Policy.OnNotice && signalled && !m.reached(now, n.ExpiresAt()) && m.reached(now, at) {
			due = append(due, n)
		}
	}
	slices.SortFunc(due, func(a, b notice.Notice) int { return a.Deadline.Compare(b.Deadline) })
	return append(due, warnings...)
}

// imminentNotices returns the notices that every container is told of.
func (m *Machine) imminentNotices(now time.Time) []notice.Notice {
	return slices.DeleteFunc(slices.Clone(m.node.Notices), func(n notice.Notice) bool {
		return n.IsWarning() || m.reached(now, n.ExpiresAt()) || !m.reached(now, n.ActAt(notice.Lead))
	})
}

// nextNoticeReport reports the start and the end of each notice, also to a container that has not opted in.
func (m *Machine) nextNoticeReport(now time.Time, c *Container) *Action {
	imminent := m.imminentNotices(now)
	for _, n := range imminent {
		if !c.reportedNotices[n.Key()] {
			c.reportedNotices[n.Key()] = true
			return &Action{Kind: ReportNotice, Notice: &n}
		}
	}
	if len(c.reportedNotices) == 0 || len(imminent) > 0 || c.phase != Idle || c.Stopping() {
		return nil
	}
	if c.optedIn() && len(m.dueNotices(now, c)) > 0 {
		return nil
	}
	clear(c.reportedNotices)
	return &Action{Kind: ReportNoticeEnd}
}

// ShuttingDown reports whether there is a notice that the node is shutting down.
func (m *Machine) ShuttingDown(now time.Time) bool {
	return slices.ContainsFunc(m.node.Notices, func(n notice.Notice) bool { return n.IsShutdown() && n.Imminent(now) })
}

func (m *Machine) shutdownNotice(now time.Time) *notice.Notice {
	for _, n := range m.imminentNotices(now) {
		if n.IsShutdown() {
			return &n
		}
	}
	return nil
}

func (m *Machine) nextShutdownStop(now time.Time, c *Container) *Action {
	n := m.shutdownNotice(now)
	// A container that kubelet has started during the shutdown is left alone. Kubelet would only start it again.
	if n == nil || !m.node.StopOnShutdown || c.stop != nil || c.noticesAtStart[n.Key()] {
		return nil
	}
	m.RequestStop(c, StopRequest{Signal: syscall.SIGTERM, At: now, Grace: max(n.Deadline.Sub(now), 0), HasHandler: true, Assessed: true})
	c.stop.forShutdown = true
	// The machine has just tried to signal the container for the notice.
	c.signalledForStop = true
	return &Action{Kind: BeginShutdownStop, Notice: n}
}

// cancelShutdownStops takes back the stops for a shutdown that did not happen.
func (m *Machine) cancelShutdownStops(now time.Time) {
	if m.shutdownNotice(now) != nil {
		return
	}
	for _, c := range m.containers {
		if c.stop != nil && c.stop.forShutdown {
			c.stop = nil
			c.signalledForStop = c.stopsWith != nil
			c.repeat = noRepeat
		}
	}
}

func (m *Machine) savesForNotice() bool {
	return slices.ContainsFunc(m.containers, func(c *Container) bool { return c.phase == Saving && c.save.notice != nil })
}

// stopsForShutdown reports whether the node is shutting down, and a stopping container can still use its time.
func (m *Machine) stopsForShutdown(now time.Time) bool {
	return m.node.StopOnShutdown && m.shutdownNotice(now) != nil && slices.ContainsFunc(m.containers, func(c *Container) bool {
		return c.stop != nil && !c.stop.killed && !m.reached(now, m.usefulUntil(c))
	})
}
