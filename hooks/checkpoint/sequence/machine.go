// Package sequence is the state machine for the stop sequence of one pod. It decides when each
// container gets the checkpoint signal, the stop signal and SIGKILL, and whether an exit is an
// interruption. It does no I/O and reads no clock.
package sequence

import (
	"slices"
	"syscall"
	"time"

	"github.com/gpuguard/gpuguard/hooks/notice"
)

const (
	// EvictionGrace is the grace period that kubelet gives on a hard eviction.
	EvictionGrace = 2 * time.Second
	// podStopGap is the pause after which a container's stop no longer belongs to the previous stop
	// of the pod. Kubelet stops a native sidecar only when the containers after it have exited.
	podStopGap = 10 * time.Second
)

// Machine is the stop sequence of one pod. The methods in this file take in events, and
// [Machine.Advance] returns what is to be done. The zero value is a pod with no containers.
type Machine struct {
	containers []*Container
	node       Node
	// rehearsal is a notice for this pod alone, or nil.
	rehearsal *notice.Notice
	podStop   podStop
	// lastCertainSave is the last time at which a container was saving that is known to handle the signal.
	lastCertainSave time.Time
	// lastSuccess is the last time at which a workload ran to its end. Kubelet then stops the native sidecars.
	lastSuccess time.Time
	// lastFinished is the last time at which a workload exited that had said that its work was complete.
	lastFinished time.Time
	needsNode    bool
	wake         time.Time
}

// Node is what the machine knows about the node and the config.
type Node struct {
	Notices []notice.Notice
	// Enforcing is false if the caller sends no checkpoint signal. No stop then waits for a save.
	Enforcing bool
	// StopOnShutdown makes the machine stop the pod's containers when the node shuts
	// down. Otherwise systemd would signal all of their processes at the same time.
	StopOnShutdown bool
}

// podStop is one stop of the pod, which reaches the shim as one request for each container.
type podStop struct {
	lastExit time.Time
	// The pod has one hold. It runs from holdStart for holdLimit, which never grows.
	holdStart time.Time
	holdLimit time.Duration
	// hadSaver is true once a container has been saving during the stop.
	hadSaver bool
}

// SetNode replaces what the machine knows about the node.
func (m *Machine) SetNode(node Node) { m.node = node }

// Containers returns the running containers.
func (m *Machine) Containers() []*Container { return slices.Clone(m.containers) }

// Start adds a container.
func (m *Machine) Start(now time.Time, options Options) *Container {
	c := &Container{
		options:            options,
		startedAt:          now,
		signalledForNotice: map[noticeStage]bool{},
		reportedNotices:    map[notice.Key]bool{},
	}
	c.noticesAtStart = m.noticesAtStart(now, c)
	for _, other := range m.containers {
		c.besideGPUs = c.besideGPUs || other.options.HasGPUs
		other.besideGPUs = other.besideGPUs || options.HasGPUs
	}
	m.containers = append(m.containers, c)
	return c
}

// Exit removes a container, and reports whether its work was interrupted. succeeded is true for the exit code 0.
func (m *Machine) Exit(now time.Time, c *Container, succeeded bool) (interrupted bool) {
	// A failure long after a notice has ended is the workload's own.
	ownFailure := !succeeded && c.phase == Idle && c.stop == nil && c.lastWord == NoWord && now.Sub(c.save.signalledAt) > c.Timeout()
	interrupted = m.Interrupted(now, c) && !ownFailure
	m.containers = slices.DeleteFunc(m.containers, func(other *Container) bool { return other == c })
	if c.phase != Idle && !c.save.Uncertain && !c.save.secondary {
		m.lastCertainSave = now
	}
	if succeeded && !interrupted && c.stop == nil && c.optedIn() && !c.IsSecondary() {
		m.lastSuccess = now
		if c.Finished() {
			m.lastFinished = now
		}
	}
	if c.stop != nil {
		m.podStop.lastExit = now
	}
	return interrupted
}

// RequestStop takes in the first request to stop a container.
func (m *Machine) RequestStop(c *Container, request StopRequest) {
	if !m.AnyStopRequested() && request.At.Sub(m.podStop.lastExit) > podStopGap {
		m.podStop = podStop{}
	}
	if !c.Stopping() {
		c.repeat = c.repeatRuleAt(request.At)
	}
	c.stop = &stop{StopRequest: request}
	m.allowHold(c.stop)
}

// RepeatStop takes in a later request to stop a container, and reports whether to send its signal now.
func (m *Machine) RepeatStop(now time.Time, c *Container, signal syscall.Signal, grace time.Duration) (send bool) {
	send = !c.stop.forwardedAt.IsZero()
	// Unless the machine began the stop, containerd is repeating its request after a restart.
	if c.stop.forShutdown {
		send = send && signal != c.stop.Signal
		c.stop.forShutdown = false
		c.stop.Signal = signal
		c.stop.Grace = min(c.stop.Grace, now.Add(grace).Sub(c.stop.At))
	}
	if !send || c.repeatsSignal(signal) {
		return false
	}
	c.stop.signalSkipped = false
	return true
}

// RequestKill takes in containerd's SIGKILL. A SIGKILL that follows no stop request is never held.
func (m *Machine) RequestKill(now time.Time, c *Container) {
	if c.stop == nil {
		m.RequestStop(c, StopRequest{Signal: syscall.SIGKILL, At: now, Assessed: true})
		c.stop.forwardedAt = now
		c.signalledForStop = true
		c.repeat = noRepeat
	}
	c.stop.killRequested = true
	c.stop.forShutdown = false
	// Until now the grace period was derived from the deadline of a call, and may have been too long.
	c.stop.Grace = min(c.stop.Grace, now.Sub(c.stop.At))
}

// Assessment is what has become known about a container's stop.
type Assessment struct {
	// Hold replaces [StopRequest.Hold].
	Hold time.Duration
	// SignalNow has the containers that are to save now, because the whole pod is stopping.
	SignalNow []*Container
	// Awaited has the containers that save after their preStop hook. The stop waits for them.
	Awaited []*Container
}

// Assess completes a stop request.
func (m *Machine) Assess(c *Container, assessment Assessment) {
	c.stop.Hold = assessment.Hold
	c.stop.Assessed = true
	c.stop.awaited = assessment.Awaited
	m.allowHold(c.stop)
	for _, other := range assessment.SignalNow {
		if other.SavesOnStop() {
			other.repeat = other.repeatRuleAt(c.stop.At)
			other.stopsWith = c
		}
	}
}

// allowHold starts the pod's hold with the first stop that may be held.
func (m *Machine) allowHold(s *stop) {
	if s.Hold == 0 {
		return
	}
	if m.podStop.holdStart.IsZero() {
		m.podStop.holdStart = s.At
		m.podStop.holdLimit = s.Hold
	}
	m.LimitHold(s.Hold)
}

// LimitHold shortens the pod's hold to the given length, counted from its start.
func (m *Machine) LimitHold(limit time.Duration) {
	m.podStop.holdLimit = min(m.podStop.holdLimit, limit)
}

// MayHold reports whether a container's SIGKILL is being held, or will be held if the container does not exit first.
func (m *Machine) MayHold() bool {
	mayBeHeld := func(c *Container) bool { return c.stop != nil && c.stop.Hold > 0 && !c.stop.killed }
	return m.podStop.hadSaver && m.podStop.holdLimit > 0 && slices.ContainsFunc(m.containers, mayBeHeld)
}

// Delivery describes the processes that a checkpoint signal has reached.
type Delivery struct {
	// GetsStopSignal is true if the container's stop signal would reach one of the processes.
	GetsStopSignal bool
	// Uncertain is true if each of the processes may be ignoring the signal.
	Uncertain bool
	// UsesGPU is true if one of the processes has a GPU open.
	UsesGPU bool
}

// Signalled takes in the result of a [SendCheckpointSignal] action that has reached a process.
func (m *Machine) Signalled(now time.Time, a Action, delivery Delivery) {
	c := a.Container
	if a.Notice != nil && a.Notice.IsWarning() {
		// A warning must not replace the stricter rule for a notice that has ended.
		if c.save.advisory || !m.Interrupted(now, c) {
			c.save = save{Delivery: delivery, signalledAt: now, advisory: true, secondary: c.IsSecondary() && !delivery.UsesGPU}
		}
		return
	}
	c.phase = Saving
	c.save = save{Delivery: delivery, signalledAt: now, notice: a.Notice, deadline: a.Deadline}
	c.save.advisory = a.Notice != nil && m.rehearsal != nil && *a.Notice == *m.rehearsal
	if c.IsSecondary() && !delivery.UsesGPU {
		c.save.secondary = true
		c.endSave(Finishing, now.Add(staleAfterSave))
	}
}

// IsSecondary reports whether the container is presumed to serve the pod's containers that have GPUs.
func (c *Container) IsSecondary() bool {
	return c.besideGPUs && !c.options.HasGPUs && len(c.options.Policy.Containers) == 0
}

// Answer takes in a write to the workload's FIFO, and reports whether it has ended a save.
func (m *Machine) Answer(now time.Time, c *Container, word Word) (endedSave bool) {
	if word != NoWord {
		c.lastWord = word
	}
	c.save.acknowledged = true
	if c.phase != Saving {
		return false
	}
	c.endSave(SaveEnded, now.Add(staleAfterSave))
	return true
}

// SaversExited records that all signalled processes have exited. The stop signal can then no longer be a repeat.
func (m *Machine) SaversExited(now time.Time, c *Container) {
	c.save.GetsStopSignal = false
	if c.phase == Saving {
		c.endSave(Finishing, now.Add(staleAfterSaversExit))
	}
	if c.stop != nil && c.stop.signalSkipped {
		c.stop.signalSkipped = false
		c.stop.forwardedAt = time.Time{}
	}
}

// SetStopHandler records whether the main process of a container that is stopping for a shutdown handles the stop signal.
func (m *Machine) SetStopHandler(c *Container, hasHandler bool) { c.stop.HasHandler = hasHandler }

// SetRehearsal sets a notice for which every container that has opted in is signalled at once. nil ends the rehearsal.
func (m *Machine) SetRehearsal(n *notice.Notice) { m.rehearsal = n }

// AnySaving reports whether a container is in the phase [Saving].
func (m *Machine) AnySaving() bool {
	return slices.ContainsFunc(m.containers, func(c *Container) bool { return c.phase == Saving })
}

// MayBeSaving is like the phase [Saving]. It is also true for a secondary container that
// still has time, if no container with GPUs has saved, because that container may then be the pod's only saver.
func (m *Machine) MayBeSaving(now time.Time, c *Container) bool {
	onlySaver := c.save.secondary && !c.save.acknowledged && m.lastCertainSave.Before(c.save.signalledAt)
	return c.phase == Saving || (c.phase == Finishing && onlySaver && now.Before(c.save.deadline))
}

// AnyStopRequested reports whether a running container has been asked to stop.
func (m *Machine) AnyStopRequested() bool {
	return slices.ContainsFunc(m.containers, func(c *Container) bool { return c.stop != nil })
}
