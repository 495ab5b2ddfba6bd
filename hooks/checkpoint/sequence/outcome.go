package sequence

import "time"

// Word is a statement of the workload about its own work.
type Word int

const (
	// NoWord is any other write to the FIFO.
	NoWord Word = iota
	// Finished says that the work is complete.
	Finished
	// Unfinished says that the work was interrupted.
	Unfinished
)

// ignoredSignalMargin is how long after its timeout a process that may be ignoring the signal is taken to have ignored it.
const ignoredSignalMargin = 10 * time.Minute

// Interrupted reports whether an exit now would leave the container's work unfinished.
func (m *Machine) Interrupted(now time.Time, c *Container) bool {
	switch {
	case c.lastWord != NoWord:
		return c.lastWord == Unfinished
	case c.optedIn() && c.stop != nil && c.stop.forShutdown:
		return true
	case c.save.signalledAt.IsZero():
		return false
	case c.save.secondary && m.lastFinished.After(c.save.signalledAt):
		// The container that it serves has completed the pod's work.
		return false
	case c.phase != Idle:
		return true
	default:
		return !c.carriedOn(now)
	}
}

// carriedOn reports whether the workload has plainly gone on working after a warning, or after a notice that has ended.
func (c *Container) carriedOn(now time.Time) bool {
	pastTimeout := now.Sub(c.save.signalledAt) - c.Timeout()
	switch {
	case c.save.advisory || c.save.acknowledged || c.save.secondary:
		return pastTimeout > 0
	case c.save.Uncertain:
		return pastTimeout > ignoredSignalMargin
	default:
		return false
	}
}

// SaidUnfinished reports whether the workload has said that it was interrupted.
func (c *Container) SaidUnfinished() bool { return c.lastWord == Unfinished }

// Finished reports whether the workload has said that its work is complete.
func (c *Container) Finished() bool { return c.lastWord == Finished }
