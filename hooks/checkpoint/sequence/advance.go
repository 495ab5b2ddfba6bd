package sequence

import (
	"maps"
	"slices"
	"time"

	"github.com/gpuguard/gpuguard/hooks/notice"
)

// Advance returns the actions that have become due. The caller performs them, and calls Advance
// again until it returns nothing. The next call is then due at [Machine.Wake], or after any event.
func (m *Machine) Advance(now time.Time) []Action {
	m.wake = time.Time{}
	m.cancelShutdownStops(now)
	// The checkpoint signals come first and alone, because all waiting depends on who catches them.
	if actions := m.forEach(now, m.nextSignal); len(actions) > 0 {
		return actions
	}
	if actions := slices.Concat(m.forEach(now, m.nextNoticeReport), m.forEach(now, m.nextShutdownStop)); len(actions) > 0 {
		return actions
	}
	if m.AnySaving() && m.AnyStopRequested() {
		m.podStop.hadSaver = true
	}
	m.stopWaitingForUncertainSavers(now)
	actions := slices.Concat(m.forEach(now, m.nextInSave), m.forEach(now, m.nextStopSignal), m.forEach(now, m.nextKill))
	m.needsNode = m.savesForNotice() || m.stopsForShutdown(now)
	return actions
}

// Wake returns the time at which [Machine.Advance] next has something to do. It is zero if there is no such time.
func (m *Machine) Wake() time.Time { return m.wake }

// NeedsNode reports whether the pod is using the time that a notice gives, as of the last [Machine.Advance].
func (m *Machine) NeedsNode() bool { return m.needsNode }

// forEach calls step for each container that has not been killed, and collects the actions.
func (m *Machine) forEach(now time.Time, step func(time.Time, *Container) *Action) []Action {
	var actions []Action
	for _, c := range m.containers {
		if c.Killed() {
			continue
		}
		if a := step(now, c); a != nil {
			a.Container = c
			actions = append(actions, *a)
		}
	}
	return actions
}

// reached reports whether the time t has come. If not, it makes sure that the machine is woken by then.
func (m *Machine) reached(now, t time.Time) bool {
	if now.Before(t) && (m.wake.IsZero() || t.Before(m.wake)) {
		m.wake = t
	}
	return !now.Before(t)
}

func (m *Machine) nextSignal(now time.Time, c *Container) *Action {
	switch {
	case !c.optedIn():
		return nil
	case m.stopDidNotCome(now, c):
		c.stopsWith = nil
		c.signalledForStop = false
		c.repeat = noRepeat
		if c.save.notice == nil {
			c.phase = Idle
		}
		return &Action{Kind: ReportNoStop}
	case c.Stopping():
		return m.nextSignalForStop(now, c)
	default:
		return m.nextSignalForNotice(now, c)
	}
}

// stopDidNotCome reports whether a container was signalled for a stop of the pod,
// which has turned out to be a stop of another container only.
func (m *Machine) stopDidNotCome(now time.Time, c *Container) bool {
	return c.stopsWith != nil && c.phase != Saving && !m.AnyStopRequested() && m.reached(now, m.podStop.lastExit.Add(podStopGap))
}

func (m *Machine) nextSignalForStop(now time.Time, c *Container) *Action {
	var shutdown *notice.Notice
	wanted := c.options.Policy.OnStop
	if c.stop != nil && c.stop.forShutdown {
		shutdown = m.shutdownNotice(now)
		wanted = true
	}
	signal := &Action{Kind: SendCheckpointSignal, Notice: shutdown, Deadline: m.saveDeadline(c, now, shutdown)}

	switch {
	case c.repeat == repeatLate && m.lateRepeatIsDue(now, c):
		// The container stays in the phase Saving, also if this signal reaches no process.
		c.repeat = noRepeat
		if wanted || (c.stop != nil && c.repeatsSignal(c.stop.Signal)) {
			c.signalledForStop = true
			return signal
		}
	case c.repeat == repeatNow:
		c.repeat = noRepeat
		c.phase = Idle
		c.save.acknowledged = false
		c.signalledForStop = false
	}
	if c.phase != Idle || c.signalledForStop || !wanted {
		return nil
	}
	c.signalledForStop = true
	return signal
}

func (m *Machine) nextSignalForNotice(now time.Time, c *Container) *Action {
	due := m.dueNotices(now, c)
	if c.save.notice != nil {
		if len(due) > 0 && !due[0].IsWarning() {
			c.save.notice = &due[0]
			return nil
		}
		// The event may only have been postponed, so the container can be signalled for it again.
		ended := c.save.notice.Key()
		maps.DeleteFunc(c.signalledForNotice, func(stage noticeStage, _ bool) bool { return stage.key == ended })
		clear(c.reportedNotices)
		c.phase = Idle
		c.save.notice = nil
		return &Action{Kind: ReportNoticeEnd}
	}
	for _, n := range due {
		stage := stageOf(n, now)
		if c.signalledForNotice[stage] {
			continue
		}
		c.signalledForNotice[stage] = true
		if n.IsWarning() {
			return &Action{Kind: SendCheckpointSignal, Notice: &n}
		}
		c.reportedNotices[stage.key] = true
		return &Action{Kind: SendCheckpointSignal, Notice: &n, Deadline: m.saveDeadline(c, now, &n)}
	}
	return nil
}

// saveDeadline returns the end of a save that starts at the given time. n is the notice that the save is for, or nil.
func (m *Machine) saveDeadline(c *Container, start time.Time, n *notice.Notice) time.Time {
	deadline := start.Add(c.Timeout())
	if n != nil {
		deadline = earlier(deadline, n.Deadline)
	}
	if c.Stopping() {
		deadline = earlier(deadline, m.stopSignalDeadline(c.stoppedContainer()))
	}
	return deadline
}

// stopWaitingForUncertainSavers ends the wait for a sidecar that may be ignoring the signal, once the
// pod's certain savers are done, or the pod's work is complete. The sidecar keeps the time that remains.
func (m *Machine) stopWaitingForUncertainSavers(now time.Time) {
	if slices.ContainsFunc(m.containers, (*Container).certainlySaving) {
		m.lastCertainSave = now
		return
	}
	for _, c := range m.containers {
		followsCertainSave := c.save.signalledAt.Sub(m.lastCertainSave) < podStopGap
		if c.phase == Saving && (followsCertainSave || m.stopFollowsSuccess(c)) {
			c.endSave(Finishing, now.Add(staleAfterSave))
		}
	}
}

// stopFollowsSuccess reports whether kubelet seems to be stopping the container because the pod's work is complete.
func (m *Machine) stopFollowsSuccess(c *Container) bool {
	if c.stop == nil || c.stop.Hold > 0 || c.save.notice != nil {
		return false
	}
	sinceSuccess := c.stop.At.Sub(m.lastSuccess)
	return sinceSuccess >= 0 && sinceSuccess < podStopGap
}

func (m *Machine) nextInSave(now time.Time, c *Container) *Action {
	if c.phase != Saving {
		return nil
	}
	deadline := m.saveDeadline(c, c.save.signalledAt, c.save.notice)
	// Until the stop has been assessed, a hold may still extend the deadline.
	if m.reached(now, deadline) && (c.stop == nil || c.stop.Assessed) {
		c.endSave(SaveEnded, c.save.signalledAt)
		return &Action{Kind: ReportTimeout}
	}
	if deadline.Equal(c.save.deadline) {
		return nil
	}
	c.save.deadline = deadline
	return &Action{Kind: UpdateDeadline, Notice: c.save.notice, Deadline: deadline}
}

func earlier(a, b time.Time) time.Time {
	if b.Before(a) {
		return b
	}
	return a
}
