package checkpoint

import (
	"context"
	"syscall"
	"time"

	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/workload"
)

// Kill takes in a signal for a container's main process, and returns at once.
// It reports whether the caller is to deliver the signal now; if not, the
// supervisor does when the time has come.
func (s *Supervisor) Kill(ctx context.Context, id string, signal syscall.Signal) (deliver bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	c := s.containers[id]
	if c == nil || c.state == nil || c.exitCode != nil {
		return true
	}
	s.config = s.env.Config()
	deadline, hasDeadline := ctx.Deadline()
	left := max(time.Until(deadline), 0)
	switch j := c.state; {
	case signal == syscall.SIGKILL && j.stop != nil && j.stop.killed:
		return true
	case signal == syscall.SIGKILL:
		s.machine.requestKill(time.Now(), j)
		return s.runFor(j, actKill)
	case signal != syscall.SIGTERM && (!hasDeadline || c.Role == workload.Standalone):
		// An image's STOPSIGNAL can be any signal, but CRI's stop has a
		// deadline, and a plain "ctr task kill" has none.
		return true
	case j.stop != nil:
		deliver = s.machine.repeatStop(time.Now(), j, signal, realGrace(left, s.env.NodeConfig().RequestTimeout.Duration, c.Grace))
		s.run()
		return deliver
	default:
		s.beginStop(c, signal, left)
		return s.runFor(j, actForward)
	}
}

func (s *Supervisor) beginStop(c *container, signal syscall.Signal, left time.Duration) {
	nodeConfig := s.env.NodeConfig()
	c.pressure = gatherEvidence(nodeConfig)
	hold := holdInputs{
		config:   s.config,
		callTime: left,
		grace:    realGrace(left, nodeConfig.RequestTimeout.Duration, c.Grace),
		pressure: c.pressure,
	}
	main, _ := readProcess(c.pid)
	request := stop{signal: signal, at: time.Now(), grace: hold.grace, hasStopHandler: main.reactsTo(signal)}
	mayHold := s.config.Mode == config.Enforce && c.Role == workload.Member
	if request.assessed = !mayHold; mayHold {
		request.hold = hold.limit()
	}
	s.machine.requestStop(c.state, request)
	if s.config.Mode == config.Off {
		return
	}
	s.record(c, stopEntry(c.state, c.pressure))
	if c.Role == workload.Member {
		s.queryAgent(c, hold, mayHold)
	}
}

// OOMKilled notes that the kernel has killed one of a container's processes.
func (s *Supervisor) OOMKilled(id string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if c := s.containers[id]; c != nil && !c.oomKill && s.env.Config().Mode != config.Off {
		c.oomKill = true
		s.record(c, oomEntry())
	}
}

// Exited takes in the exit of a container's main process, and returns the code
// to report. Every way that containerd learns of the exit goes through here,
// and the first decides for all.
func (s *Supervisor) Exited(id string, code uint32) uint32 {
	s.mu.Lock()
	defer s.mu.Unlock()
	c := s.containers[id]
	if c == nil {
		return code
	}
	if c.exitCode != nil {
		return *c.exitCode
	}
	s.config = s.env.Config()
	now, reported := time.Now(), code
	c.exitCode = &reported
	// A quick container exits before its start has been reported.
	j := &containerState{}
	if c.state != nil {
		j = c.state
		s.readMailbox(c)
		s.machine.exit(now, j, code == 0)
	}
	if code == 0 && j.interrupted() {
		reported = c.policy.InterruptedExitCode
	}
	if s.config.Mode != config.Off {
		s.record(c, exitEntry(j, now, code, reported, c.notice != nil && s.machine.shutdown(now) != nil))
	}
	if c.notice != nil && (j.stop != nil || j.interrupted() || s.machine.shutdown(now) != nil) {
		c.terminationMessage = noticeEntry(*c.notice).Message
	}
	if c.notice != nil && j.interrupted() && reported != 0 {
		s.interruption = c.terminationMessage
	}
	// At each exit anew: Kubernetes takes the mark off a pod that lives on for 2 minutes.
	if c.notice != nil && s.interruption != "" && c.Role == workload.Member {
		s.markInterrupted(c)
	}
	s.run()
	return reported
}
