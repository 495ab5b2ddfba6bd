package checkpoint

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"syscall"
	"time"

	"github.com/containerd/errdefs"
	"github.com/containerd/log"

	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/journal"
)

const (
	// watchPeriod is how often the savers and the node are looked at during a save or a hold.
	watchPeriod = 250 * time.Millisecond
	// killRetry paces a signal that runc failed to send. containerd has been
	// told that it was sent, so nobody else would try again.
	killRetry    = time.Second
	killAttempts = 5
)

// run carries out all that is due, and returns how many containers got the
// checkpoint signal. The caller holds mu, as for everything in this file.
func (s *Supervisor) run() (signalled int) {
	return s.drain(func(action) bool { return false })
}

// runFor is run, except that it leaves one kind of signal for one workload to the
// caller, and reports whether that is due. A pod that takes no checkpoints thus
// gets its signals within containerd's own calls, errors included.
func (s *Supervisor) runFor(j *containerState, kind actionKind) (due bool) {
	s.drain(func(a action) bool {
		callers := a.container == j && a.kind == kind
		due = due || callers
		return callers
	})
	return due
}

func (s *Supervisor) drain(leftToCaller func(action) bool) (signalled int) {
	for {
		actions := s.machine.advance(time.Now())
		if len(actions) == 0 {
			s.schedule()
			s.releaseShutdown()
			return signalled
		}
		for _, a := range actions {
			if s.perform(s.containers[a.container.id], a, leftToCaller(a)) {
				signalled++
			}
		}
	}
}

// schedule sets the one timer. An idle shim has none.
func (s *Supervisor) schedule() {
	if s.timer != nil {
		s.timer.Stop()
	}
	wake := s.machine.wake
	if next := time.Now().Add(watchPeriod); s.machine.holding() || slices.ContainsFunc(s.machine.containers, (*containerState).waitsForSavers) {
		wake = earlier(cmp.Or(wake, next), next)
	}
	if wake.IsZero() {
		return
	}
	s.timer = time.AfterFunc(time.Until(wake), func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.config = s.env.Config()
		if s.machine.holding() {
			s.watchHold()
		}
		s.watchSavers()
		s.run()
	})
}

// watchSavers ends the save of a workload that is not its container's main process.
func (s *Supervisor) watchSavers() {
	for _, j := range s.machine.containers {
		c := s.containers[j.id]
		if !j.waitsForSavers() || slices.ContainsFunc(c.savers, isAlive) {
			continue
		}
		// A last word from the workload, or the container's own exit, tells more than this.
		if !s.readMailbox(c) && isAlive(process{pid: c.pid}) {
			if j.phase == saving {
				s.record(c, saversExitedEntry(j, time.Now()))
			}
			s.machine.saversExited(j)
		}
	}
}

// watchHold shortens a hold that has begun to endanger the node.
func (s *Supervisor) watchHold() {
	switch p := gatherEvidence(s.env.NodeConfig()); {
	case p.diskFull:
		for _, j := range s.machine.containers {
			if j.held() {
				s.record(s.containers[j.id], journal.Entry{Kind: journal.KindHold, Message: "ending the hold early: the disk is about to fill"})
			}
		}
		s.machine.limitHold(0)
	case p.memory:
		s.machine.limitHold(s.config.MaxHoldMemory.Duration)
	}
}

// perform reports whether the action sent a checkpoint signal.
func (s *Supervisor) perform(c *container, a action, leftToCaller bool) bool {
	now, recording := time.Now(), s.config.Mode != config.Off
	switch a.kind {
	case actSignal:
		return s.signal(c, a)
	case actAnnounce:
		s.post(c, a)
	case actRearm:
		if c.mailbox != nil {
			s.logError(c, c.mailbox.clear())
		}
		c.notice = nil
		if recording {
			s.record(c, journal.Entry{Kind: journal.KindNoticeEnded, Message: "the notice was withdrawn or has lapsed"})
		}
	case actTell:
		if recording {
			s.noteNotice(c, *a.notice)
			s.say(c, noticeLine(*a.notice, now))
		}
	case actShutdown:
		s.resume(c)
		main, _ := readProcess(c.pid)
		a.container.stop.hasStopHandler = main.reactsTo(a.container.stop.signal)
		s.record(c, shutdownEntry(a.container))
	case actTimeout:
		s.record(c, timeoutEntry(a.container, now))
	case actHold:
		s.record(c, holdEntry(a, now))
	case actForward:
		if !leftToCaller {
			go s.kill(c, a.container.stop.signal)
		}
	case actKill:
		if recording {
			s.record(c, killEntry(a.container, now))
		}
		if !leftToCaller {
			go s.kill(c, syscall.SIGKILL)
		}
	}
	return false
}

// kill runs without mu: containerd's task service waits for runc.
func (s *Supervisor) kill(c *container, signal syscall.Signal) {
	var err error
	for range killAttempts {
		if err = s.env.Kill(s.ctx, c.ID, signal); err == nil || errors.Is(err, errdefs.ErrNotFound) {
			return
		}
		time.Sleep(killRetry)
	}
	s.logError(c, fmt.Errorf("send %s: %w", signalName(signal), err))
}

func (s *Supervisor) logError(c *container, err error) {
	if err != nil {
		log.G(s.ctx).WithError(err).WithField("id", c.ID).Error("error in the stop sequence")
	}
}
