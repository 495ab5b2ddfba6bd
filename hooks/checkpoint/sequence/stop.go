package sequence

import (
	"slices"
	"time"
)

// This file decides when a stopping container gets its stop signal and its SIGKILL.

const (
	// siblingStopWait is how long a container's stop waits for the stop of a container
	// that may need to save. Kubelet sends a pod's stop requests in parallel, in no order.
	siblingStopWait = 500 * time.Millisecond
	// The stop signal is sent when 1/stopShareDivisor of the time is left, but at most maxStopShare before the end.
	stopShareDivisor = 5
	maxStopShare     = 5 * time.Second
)

// killDeadline returns the latest time at which a stopping container gets SIGKILL, if containerd asks for it on time.
func (m *Machine) killDeadline(c *Container) time.Time {
	graceEnd := c.stop.At.Add(c.stop.Grace)
	// No container is held for longer than the pod has asked for.
	asked := max(c.options.PodGrace, c.Timeout()+EvictionGrace)
	holdEnd := m.podStop.holdStart.Add(min(m.podStop.holdLimit, asked))
	if c.stop.Hold > 0 && holdEnd.After(graceEnd) {
		return holdEnd
	}
	return graceEnd
}

// stopSignalDeadline returns the latest time for the stop signal, which leaves the container time to act on it.
func (m *Machine) stopSignalDeadline(c *Container) time.Time {
	end := m.killDeadline(c)
	share := maxStopShare
	// A hold exists for the save, so the stop signal gets no more time than on any eviction.
	if end.After(c.stop.At.Add(c.stop.Grace)) {
		share = EvictionGrace
	}
	return end.Add(-min(share, end.Sub(c.stop.At)/stopShareDivisor))
}

func (m *Machine) nextStopSignal(now time.Time, c *Container) *Action {
	if c.stop == nil || !c.stop.forwardedAt.IsZero() || c.phase == Saving {
		return nil
	}
	if m.AnySaving() {
		if !m.reached(now, m.stopSignalDeadline(c)) {
			return nil
		}
	} else if m.expectsSaver(now, c) {
		// There is no hold without a save, so this wait must end within the grace period.
		withinGrace := c.stop.At.Add(c.stop.Grace - min(maxStopShare, c.stop.Grace/stopShareDivisor))
		if !m.reached(now, earlier(m.stopSignalDeadline(c), withinGrace)) {
			return nil
		}
	}
	c.stop.forwardedAt = now
	c.stop.signalSkipped = c.repeatsSignal(c.stop.Signal)
	if c.stop.signalSkipped {
		return nil
	}
	return &Action{Kind: SendStopSignal}
}

// expectsSaver reports whether another container may yet begin to save as part of the same stop.
func (m *Machine) expectsSaver(now time.Time, c *Container) bool {
	if !m.node.Enforcing || c.stop.forShutdown {
		return false
	}
	// A container that has saved must not wait for another container's preStop
	// hook, because that hook may be waiting for this container to exit.
	waitsForHooks := c.phase == Idle || c.save.secondary
	return slices.ContainsFunc(m.containers, func(other *Container) bool {
		if !other.SavesOnStop() {
			return false
		}
		awaited := waitsForHooks && slices.Contains(c.stop.awaited, other)
		return awaited || !c.stop.Assessed || !m.reached(now, c.stop.At.Add(siblingStopWait))
	})
}

// usefulUntil returns the time at which a stopping container has had all the time that it can use.
// After a save, the pod's other containers get the time that remains, if they handle their stop signal.
func (m *Machine) usefulUntil(c *Container) time.Time {
	hasNothingToDo := c.phase == SaveEnded || (c.phase == Idle && !c.stop.HasHandler)
	if hasNothingToDo && !c.stop.forwardedAt.IsZero() {
		return earlier(m.killDeadline(c), c.stop.forwardedAt.Add(EvictionGrace))
	}
	return m.killDeadline(c)
}

func (m *Machine) nextKill(now time.Time, c *Container) *Action {
	if c.stop == nil || !c.stop.killRequested {
		return nil
	}
	if m.podStop.hadSaver && !c.stop.Assessed {
		return nil
	}
	deadline := m.usefulUntil(c)
	if !m.podStop.hadSaver || c.stop.Hold == 0 || m.reached(now, deadline) {
		c.stop.killed = true
		if c.phase == Saving {
			c.endSave(SaveEnded, now)
		}
		return &Action{Kind: SendKill}
	}
	if c.stop.killHeld {
		return nil
	}
	c.stop.killHeld = true
	return &Action{Kind: ReportHold, Deadline: deadline}
}
