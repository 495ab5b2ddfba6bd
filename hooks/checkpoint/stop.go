package checkpoint

import (
	"context"
	"syscall"
	"time"

	"github.com/gpuguard/gpuguard/hooks/checkpoint/saver"
	"github.com/gpuguard/gpuguard/hooks/checkpoint/sequence"
	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/workload"
)

// Kill takes in a signal for a container's main process, and returns at once. It reports
// whether the caller is to deliver the signal now. If not, the supervisor delivers it when it is due.
func (s *Supervisor) Kill(ctx context.Context, id string, signal syscall.Signal) (deliver bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	c := s.containers[id]
	if c == nil || c.state == nil || c.exitCode != nil {
		return true
	}
	s.loadConfig()
	deadline, hasDeadline := ctx.Deadline()
	callTime := max(time.Until(deadline), 0)
	_, stopping := c.state.Stop()

	switch {
	case signal == syscall.SIGKILL && c.state.Killed():
		return true
	case signal == syscall.SIGKILL:
		s.machine.RequestKill(time.Now(), c.state)
		return s.runExcept(c, sequence.SendKill)
	case signal != syscall.SIGTERM && (!hasDeadline || c.Role == workload.Standalone):
		// An image's STOPSIGNAL can be any signal, but CRI's stop has a deadline, and a plain "ctr task kill" has none.
		return true
	case stopping:
		grace := realGrace(callTime, s.env.NodeConfig().RequestTimeout.Duration, c.Grace)
		deliver = s.machine.RepeatStop(time.Now(), c.state, signal, grace)
		s.run()
		return deliver
	default:
		s.beginStop(c, signal, callTime)
		return s.runExcept(c, sequence.SendStopSignal)
	}
}

// beginStop takes in a container's first stop request. callTime is the time left on containerd's call.
func (s *Supervisor) beginStop(c *container, signal syscall.Signal, callTime time.Duration) {
	now := time.Now()
	nodeConfig := s.env.NodeConfig()
	facts := stopFacts{
		config:         s.config,
		callTime:       callTime,
		grace:          realGrace(callTime, nodeConfig.RequestTimeout.Duration, c.Grace),
		podGrace:       c.Grace,
		pressure:       weigh(s.env.Observe(nodeConfig)),
		recentPressure: recentPressure(s.notices, now),
		shuttingDown:   s.machine.ShuttingDown(now),
	}
	c.stopCause, c.stopDetail = facts.pressure.cause()

	request := sequence.StopRequest{Signal: signal, At: now, Grace: facts.grace, HasHandler: saver.ReactsTo(c.pid, signal), Assessed: true}
	mayHold := s.config.Mode == config.Enforce && c.Role == workload.Member
	if mayHold {
		request.Assessed = false
		request.Hold = facts.holdLimit()
	}
	s.machine.RequestStop(c.state, request)
	s.record(c, stopEntry(request, c.Grace, facts.pressure))
	if s.config.Mode != config.Off && c.Role == workload.Member {
		s.investigateStop(c, facts, mayHold)
	}
}

// realGrace derives the grace period from the time left on containerd's call. Kubelet sets the call's
// timeout to the grace period plus its request timeout. Other callers use other margins, and get the fallback.
func realGrace(callTime, requestTimeout, fallback time.Duration) time.Duration {
	// Kubelet counts whole seconds, and the call has been in progress for a moment.
	if grace := (callTime - requestTimeout + time.Second - 1).Truncate(time.Second); grace > 0 {
		return grace
	}
	return fallback
}
