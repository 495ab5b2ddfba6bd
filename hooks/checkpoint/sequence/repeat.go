package sequence

import "time"

// This file decides whether a workload that was signalled for a notice is signalled again when its pod stops.

const (
	// staleAfterSave is how long after a save a workload is taken to have done new work.
	staleAfterSave = time.Second
	// staleAfterSaversExit is longer, because what runs right after a saver is usually an upload of its checkpoint.
	staleAfterSaversExit = 10 * time.Second
	// sameEventWindow is how soon after the signal a stop is taken to be the result of the same notice.
	sameEventWindow = 2 * time.Second
)

type repeatRule int

const (
	noRepeat repeatRule = iota
	// repeatNow is for a workload that has saved and gone on.
	repeatNow
	// repeatLate is for a workload that has not answered. It may still be saving, or may have saved and gone on.
	repeatLate
)

// repeatRuleAt returns the rule for a stop that begins at the given time.
func (c *Container) repeatRuleAt(stopTime time.Time) repeatRule {
	switch {
	case c.phase == Idle:
		return noRepeat
	case c.phase == Saving && stopTime.Sub(c.save.signalledAt) >= sameEventWindow:
		return repeatLate
	case c.phase != Saving && !stopTime.Before(c.save.staleAt):
		return repeatNow
	default:
		return noRepeat
	}
}

// lateRepeatIsDue reports whether the time has come for the signal of the rule repeatLate.
func (m *Machine) lateRepeatIsDue(now time.Time, c *Container) bool {
	stopped := c.stoppedContainer()
	if c.phase != Saving || !stopped.stop.Assessed {
		return false
	}
	// A workload that had saved before the stop began needs less time than had passed by then. So the second
	// signal can wait until only that much time is left, and is unlikely to disturb a save that is still running.
	needed := stopped.stop.At.Sub(c.save.signalledAt)
	latest := m.stopSignalDeadline(stopped).Add(-needed)
	return m.reached(now, earlier(latest, m.saveDeadline(c, c.save.signalledAt, c.save.notice)))
}
