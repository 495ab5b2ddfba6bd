package checkpoint

import (
	"slices"
	"time"

	"github.com/gpuguard/gpuguard/hooks/notice"
	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/journal"
)

// This file tells a container what is happening. The caller holds mu.

// findSavers returns the container's processes, and those of them that get the checkpoint signal.
func (s *Supervisor) findSavers(c *container) (t tree, chosen []process) {
	t, err := readTree(*c.group, c.pid)
	s.logError(c, err)
	if c.policy.Target.Mode == config.TargetName {
		t.addArgs(c.policy.Signal)
	}
	return t, t.choose(c.policy.Target, c.policy.Signal)
}

func (s *Supervisor) wouldSave(c *container) bool {
	if c.group == nil {
		return false
	}
	_, chosen := s.findSavers(c)
	return len(chosen) > 0
}

func (s *Supervisor) signal(c *container, a action) bool {
	mode := s.config.Mode
	if mode == config.Off || c.group == nil {
		return false
	}
	if a.notice != nil {
		s.noteNotice(c, *a.notice)
	}
	t, chosen := s.findSavers(c)
	if mode == config.Audit {
		s.record(c, auditEntry(a.container, chosen))
		return false
	}
	// What was written before the signal is no answer to it.
	s.readMailbox(c)
	s.say(c, signalLine(s.post(c, a), c.policy.Signal, len(chosen) > 0, time.Now()))
	reached, err := signalAll(*c.group, chosen, c.policy.Signal)
	s.logError(c, err)
	s.record(c, signalEntry(a, reached, time.Now()))
	if len(reached) == 0 {
		return false
	}
	if !a.deadline.IsZero() {
		s.resume(c)
	}
	// A pod that names its savers has vouched for them.
	named := len(c.policy.Containers) > 0 && len(reached) == 1 || c.policy.Target.Mode != config.TargetAuto
	c.savers = slices.DeleteFunc(slices.Clone(reached), func(p process) bool { return !named && p.mayIgnore(c.policy.Signal) })
	mayIgnoreSignal := len(c.savers) == 0
	if mayIgnoreSignal {
		c.savers = reached
	}
	s.machine.signalled(time.Now(), a, slices.ContainsFunc(reached, t.getsStopSignal), mayIgnoreSignal)
	return true
}

// post writes notice.json, and returns what it says.
func (s *Supervisor) post(c *container, a action) message {
	msg := message{Kind: "stop", Source: "containerd", Reason: "the container is being stopped", Explanation: c.explanation, Deadline: a.deadline}
	msg.Cause, msg.Detail = c.pressure.cause()
	if c.stopInfo.Cause != "" {
		msg.Cause, msg.Detail = c.stopInfo.Cause, c.stopInfo.Detail
	}
	if n := a.notice; n != nil {
		msg.Kind, msg.Source, msg.Cause, msg.Detail, msg.Reason = "notice", n.Source, journal.CauseNotice, n.Detail, n.Reason
		if n.IsWarning() {
			msg.Kind = "warning"
		}
	} else if msg.Cause != journal.CauseUnknown {
		msg.Reason = journal.Explain(msg.Cause, msg.Detail)
	}
	if c.mailbox != nil {
		s.logError(c, c.mailbox.post(msg))
	}
	return msg
}

func (s *Supervisor) noteNotice(c *container, n notice.Notice) {
	s.record(c, noticeEntry(n))
	if !n.IsWarning() && c.notice == nil {
		c.notice = &n
	}
}

// say puts a line in the container's log.
func (s *Supervisor) say(c *container, line string) {
	if s.config.Mode == config.Enforce {
		pipe := openLog(c.logPath)
		pipe.write(line)
		pipe.close()
	}
}

// resume thaws a paused container, in which a signal would wait until the kill.
func (s *Supervisor) resume(c *container) {
	if c.paused && s.env.Resume != nil {
		c.paused = false
		go func() { s.logError(c, s.env.Resume(s.ctx, c.ID)) }()
	}
}
