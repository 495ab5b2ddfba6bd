package checkpoint

import (
	"errors"
	"fmt"
	"slices"
	"syscall"
	"time"

	"github.com/containerd/errdefs"

	"github.com/gpuguard/gpuguard/hooks/checkpoint/saver"
	"github.com/gpuguard/gpuguard/hooks/checkpoint/sequence"
	"github.com/gpuguard/gpuguard/internal/journal"
)

// This file performs the machine's actions. The caller holds mu, except where a comment says otherwise.

const (
	// saverPollInterval is how often the supervisor checks whether the signalled processes have exited.
	saverPollInterval = 250 * time.Millisecond
	// holdPollInterval is how often the node's memory and disks are measured while SIGKILL may be held.
	holdPollInterval = 100 * time.Millisecond
	// killRetryInterval is the pause after runc has failed to send a signal. containerd
	// has been told that the signal was sent, so nobody else would try again.
	killRetryInterval = time.Second
	killAttempts      = 5
)

// run performs all actions that are due, and returns how many containers got the checkpoint signal.
func (s *Supervisor) run() (signalled int) {
	return s.runFiltered(func(sequence.Action) bool { return false })
}

// runExcept is like run, but leaves one kind of signal for one container to the caller, and reports whether that signal
// is due. A pod that takes no checkpoints thus gets its signals within containerd's own calls, which return the errors.
func (s *Supervisor) runExcept(c *container, kind sequence.ActionKind) (due bool) {
	s.runFiltered(func(a sequence.Action) bool {
		leftToCaller := a.Container == c.state && a.Kind == kind
		due = due || leftToCaller
		return leftToCaller
	})
	return due
}

func (s *Supervisor) runFiltered(leftToCaller func(sequence.Action) bool) (signalled int) {
	for actions := s.machine.Advance(time.Now()); len(actions) > 0; actions = s.machine.Advance(time.Now()) {
		for _, a := range actions {
			c := s.containers[a.Container.ID()]
			if a.Kind != sequence.SendCheckpointSignal {
				s.perform(c, a, leftToCaller(a))
			} else if s.sendCheckpointSignal(c, a) {
				signalled++
			}
		}
	}
	s.schedule()
	s.waiters = slices.DeleteFunc(s.waiters, func(done func() bool) bool { return done() })
	return signalled
}

// schedule sets the supervisor's timer. An idle shim has no timer.
func (s *Supervisor) schedule() {
	if s.timer != nil {
		s.timer.Stop()
	}
	var delays []time.Duration
	if wake := s.machine.Wake(); !wake.IsZero() {
		delays = append(delays, time.Until(wake))
	}
	if slices.ContainsFunc(s.machine.Containers(), (*sequence.Container).WaitsForSavers) {
		delays = append(delays, saverPollInterval)
	}
	if s.machine.MayHold() {
		delays = append(delays, holdPollInterval)
	} else {
		s.holdWatch = nil
	}
	if len(delays) > 0 {
		s.timer = time.AfterFunc(slices.Min(delays), s.onTimer)
	}
}

// onTimer takes mu.
func (s *Supervisor) onTimer() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.loadConfig()
	if s.machine.MayHold() {
		s.watchHold()
	}
	s.watchSavers()
	s.run()
}

// watchSavers ends the save of a workload that is not its container's main process.
func (s *Supervisor) watchSavers() {
	alive := func(p saver.Process) bool { return saver.Alive(p.PID) }
	for _, c := range s.running() {
		if !c.state.WaitsForSavers() || slices.ContainsFunc(c.savers, alive) {
			continue
		}
		// An answer from the workload, or the container's own exit, says more.
		if s.readMailbox(c) || !saver.Alive(c.pid) {
			continue
		}
		if c.state.Phase() == sequence.Saving {
			s.record(c, saversExitedEntry(c.state, time.Now()))
		}
		s.machine.SaversExited(time.Now(), c.state)
	}
}

func (s *Supervisor) perform(c *container, a sequence.Action, leftToCaller bool) {
	now := time.Now()
	stop, _ := c.state.Stop()
	switch a.Kind {
	case sequence.UpdateDeadline:
		s.post(c, a.Notice, a.Deadline)
	case sequence.ReportNotice:
		s.recordNotice(c, *a.Notice)
		s.writeLogLine(c, noticeLine(*a.Notice, now))
	case sequence.ReportNoticeEnd:
		s.clearMessage(c)
		c.notice = nil
		s.record(c, journal.Entry{Kind: journal.KindNoticeEnded, Message: "the notice was withdrawn or has lapsed"})
	case sequence.ReportNoStop:
		s.clearMessage(c)
	case sequence.BeginShutdownStop:
		s.resume(c)
		s.machine.SetStopHandler(c.state, saver.ReactsTo(c.pid, stop.Signal))
		s.record(c, shutdownEntry(stop, c.Grace))
	case sequence.ReportTimeout:
		s.record(c, timeoutEntry(c.state, now))
	case sequence.ReportHold:
		preferForOOMKill(c.group)
		s.record(c, holdEntry(stop, a.Deadline, now))
	case sequence.SendStopSignal:
		if !leftToCaller {
			go s.kill(c, stop.Signal)
		}
	case sequence.SendKill:
		s.record(c, killEntry(stop, now))
		if !leftToCaller {
			go s.kill(c, syscall.SIGKILL)
		}
	case sequence.SendCheckpointSignal:
		// runFiltered performs this action, because it needs the result.
	}
}

// kill runs without mu, because containerd's task service waits for runc.
func (s *Supervisor) kill(c *container, signal syscall.Signal) {
	var err error
	for range killAttempts {
		err = s.env.Kill(s.ctx, c.ID, signal)
		if err == nil || errors.Is(err, errdefs.ErrNotFound) {
			return
		}
		time.Sleep(killRetryInterval)
	}
	s.logError(c, fmt.Errorf("send %s: %w", signalName(signal), err))
}

// resume thaws a paused container. Otherwise a signal would stay pending until the container is killed.
func (s *Supervisor) resume(c *container) {
	if c.paused {
		c.paused = false
		go func() { s.logError(c, s.env.Resume(s.ctx, c.ID)) }()
	}
}
