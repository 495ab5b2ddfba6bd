package checkpoint

import (
	"slices"
	"syscall"
	"time"

	"github.com/gpuguard/gpuguard/hooks/notice"
)

// This file has the state machine's decisions about notices.

// leadMargin is added to the time a workload needs, when a far notice is scheduled.
const leadMargin = time.Minute

// dueNotices lists what the workload should act on: the earliest deadline first, warnings last.
func (m *machine) dueNotices(now time.Time, j *containerState) []notice.Notice {
	var due, warnings []notice.Notice
	lead := max(notice.Lead, j.timeout()+leadMargin)
	for _, n := range m.notices {
		switch {
		case n.IsWarning() && j.policy.OnWarning && now.Before(n.ExpiresAt()):
			warnings = append(warnings, n)
		case !n.IsWarning() && j.policy.OnNotice && !m.reached(now, n.ExpiresAt()) && m.reached(now, n.ActAt(lead)):
			due = append(due, n)
		}
	}
	slices.SortFunc(due, func(a, b notice.Notice) int { return a.Deadline.Compare(b.Deadline) })
	return append(due, warnings...)
}

// imminent lists the notices that every container should know of.
func (m *machine) imminent(now time.Time) []notice.Notice {
	return slices.DeleteFunc(slices.Clone(m.notices), func(n notice.Notice) bool {
		return n.IsWarning() || m.reached(now, n.ExpiresAt()) || !m.reached(now, n.ActAt(notice.Lead))
	})
}

// nextTell leaves a record of each notice, for a workload that has not opted in too.
func (m *machine) nextTell(now time.Time, j *containerState) *action {
	imminent := m.imminent(now)
	for _, n := range imminent {
		if !j.told[keyOf(n)] {
			j.told[keyOf(n)] = true
			return &action{kind: actTell, notice: &n}
		}
	}
	if len(j.told) == 0 || len(imminent) > 0 || j.phase != armed || j.stop != nil || len(m.dueNotices(now, j)) > 0 && j.policy.Signal != 0 {
		return nil
	}
	clear(j.told)
	return &action{kind: actRearm}
}

// shutdown returns the notice of the node's shutdown, if one stands.
func (m *machine) shutdown(now time.Time) *notice.Notice {
	for _, n := range m.imminent(now) {
		if n.IsShutdown() {
			return &n
		}
	}
	return nil
}

func (m *machine) nextForShutdown(now time.Time, j *containerState) *action {
	n := m.shutdown(now)
	if n == nil || !m.stopsOnShutdown || j.stop != nil {
		return nil
	}
	j.triedStop = true
	m.requestStop(j, stop{signal: syscall.SIGTERM, at: now, grace: max(n.Deadline.Sub(now), 0), hasStopHandler: true, assessed: true, forShutdown: true})
	return &action{kind: actShutdown, notice: n}
}

// forgetShutdown takes back the stops of a shutdown that did not happen.
func (m *machine) forgetShutdown(now time.Time) {
	if m.shutdown(now) != nil {
		return
	}
	for _, j := range m.containers {
		if j.stop != nil && j.stop.forShutdown {
			j.stop, j.triedStop = nil, false
		}
	}
}

func (m *machine) usesShutdownTime(now time.Time) bool {
	return m.stopsOnShutdown && m.shutdown(now) != nil && slices.ContainsFunc(m.containers, func(j *containerState) bool {
		return j.stop != nil && !j.stop.killed && !m.reached(now, m.lastChance(j))
	})
}
