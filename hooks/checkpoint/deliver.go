package checkpoint

import (
	"cmp"
	"slices"
	"time"

	"github.com/gpuguard/gpuguard/hooks/checkpoint/saver"
	"github.com/gpuguard/gpuguard/hooks/checkpoint/sequence"
	"github.com/gpuguard/gpuguard/hooks/notice"
	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/journal"
)

// This file is the supervisor's exchange with a workload. The caller holds mu, except for listen.

// mailboxPause keeps a workload that floods its FIFO from using up a processor in the shim.
const mailboxPause = 10 * time.Millisecond

// findSavers chooses the processes that get the container's checkpoint signal.
func (s *Supervisor) findSavers(c *container) saver.Choice {
	if c.group == nil {
		return saver.Choice{}
	}
	choice, err := saver.Find(c.group, c.pid, c.policy.Target, c.policy.Signal)
	s.logError(c, err)
	return choice
}

// sendCheckpointSignal reports whether the signal has reached a process.
func (s *Supervisor) sendCheckpointSignal(c *container, a sequence.Action) bool {
	if s.config.Mode == config.Off || c.group == nil {
		return false
	}
	if a.Notice != nil {
		s.recordNotice(c, *a.Notice)
	}
	choice := s.findSavers(c)
	if s.config.Mode == config.Audit {
		s.record(c, auditEntry(c.policy.Signal, choice))
		return false
	}

	// What the workload has written before the signal is not an answer to the signal.
	s.readMailbox(c)
	msg := s.post(c, a.Notice, a.Deadline)
	s.writeLogLine(c, signalLine(msg, c.policy.Signal, choice, time.Now()))
	reached, err := choice.Signal(c.group)
	s.logError(c, err)
	s.record(c, signalEntry(c.policy.Signal, c.state.Timeout(), a.Deadline, choice, reached))
	if len(reached) == 0 {
		return false
	}
	if !a.Deadline.IsZero() {
		s.resume(c)
	}

	c.signalledFor = a.Notice
	c.savers = certainSavers(c.policy, reached)
	delivery := sequence.Delivery{
		GetsStopSignal: slices.ContainsFunc(reached, choice.GetsStopSignal),
		Uncertain:      len(c.savers) == 0,
		UsesGPU:        slices.ContainsFunc(reached, func(p saver.Process) bool { return p.HasGPU }),
	}
	if delivery.Uncertain {
		c.savers = reached
	}
	s.machine.Signalled(time.Now(), a, delivery)
	return true
}

// certainSavers returns the signalled processes that are taken to handle the signal.
func certainSavers(policy config.CheckpointPolicy, reached []saver.Process) []saver.Process {
	namedByPod := policy.Target.Mode != config.TargetAuto || (len(policy.Containers) > 0 && len(reached) == 1)
	return slices.DeleteFunc(slices.Clone(reached), func(p saver.Process) bool {
		return !namedByPod && !p.HasGPU && p.MayIgnore(policy.Signal)
	})
}

// post writes notice.json, and returns its content. n is nil for a stop.
func (s *Supervisor) post(c *container, n *notice.Notice, deadline time.Time) message {
	msg := message{
		Kind:        "stop",
		Source:      "containerd",
		Cause:       cmp.Or(c.stopCause, journal.CauseUnknown),
		Detail:      c.stopDetail,
		Reason:      "the container is being stopped",
		Explanation: c.explanation,
		Deadline:    deadline,
	}
	switch {
	case n != nil:
		msg.Kind = "notice"
		if n.IsWarning() {
			msg.Kind = "warning"
		}
		msg.Source, msg.Reason = n.Source, n.Reason
		msg.Cause, msg.Detail = journal.CauseNotice, n.Detail
	case msg.Cause != journal.CauseUnknown:
		msg.Reason = journal.Explain(msg.Cause, msg.Detail)
	}
	if c.mailbox != nil {
		s.logError(c, c.mailbox.post(msg))
	}
	return msg
}

// repost brings notice.json up to date, if the workload has been signalled.
func (s *Supervisor) repost(c *container) {
	if c.state.Phase() != sequence.Idle && c.exitCode == nil {
		n, deadline := c.state.Announcement()
		s.post(c, n, deadline)
	}
}

func (s *Supervisor) clearMessage(c *container) {
	if c.mailbox != nil {
		s.logError(c, c.mailbox.clear())
	}
}

func (s *Supervisor) recordNotice(c *container, n notice.Notice) {
	s.record(c, noticeEntry(n))
	if !n.IsWarning() && c.notice == nil && s.config.Mode != config.Off {
		c.notice = &n
	}
}

// writeLogLine adds a line to the container's log.
func (s *Supervisor) writeLogLine(c *container, line string) {
	if s.config.Mode == config.Enforce {
		pipe := openLog(c.logPath)
		pipe.write(line)
		pipe.close()
	}
}

// listen takes in the workload's writes to its FIFO, until the FIFO is closed.
func (s *Supervisor) listen(c *container) {
	for c.mailbox.await() {
		s.mu.Lock()
		// Running the machine after every write would let a flood of writes postpone the timer.
		if s.readMailbox(c) {
			s.run()
		}
		s.mu.Unlock()
		time.Sleep(mailboxPause)
	}
}

// readMailbox reports whether the workload has ended its save.
func (s *Supervisor) readMailbox(c *container) bool {
	if c.mailbox == nil {
		return false
	}
	wrote, word := c.mailbox.take()
	if !wrote || !s.machine.Answer(time.Now(), c.state, word) {
		return false
	}
	s.record(c, doneEntry(c.state, time.Now()))
	return true
}
