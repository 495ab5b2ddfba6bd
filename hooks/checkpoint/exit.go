package checkpoint

import (
	"cmp"
	"context"
	"time"

	"github.com/containerd/log"

	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/workload"
)

// podEndDelay is how soon after its last container kubelet stops the sandbox of a pod that has succeeded.
const podEndDelay = 5 * time.Second

// OOMKilled records that the kernel has killed one of a container's processes.
func (s *Supervisor) OOMKilled(id string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if c := s.containers[id]; c != nil && !c.oomKilled {
		s.loadConfig()
		c.oomKilled = true
		s.record(c, oomEntry())
	}
}

// Exited takes in the exit of a container's main process, and returns the code to report.
// containerd learns of an exit in several ways. Each of them calls Exited, and the first call decides for all.
func (s *Supervisor) Exited(id string, code uint32) uint32 {
	s.mu.Lock()
	defer s.mu.Unlock()
	c := s.containers[id]
	if c == nil {
		if id == s.pod.sandboxID {
			s.sandboxExited()
		}
		return code
	}
	if c.exitCode != nil {
		return *c.exitCode
	}
	s.loadConfig()

	exit := s.classifyExit(c, code)
	c.exitCode = &exit.reported
	s.pod.exited[c.Name] = ContainerStatus{Name: c.Name, ExitCode: exit.reported, Interrupted: exit.interrupted, Finished: exit.finished}
	entry := exitEntry(exit)
	s.record(c, entry)
	s.cancelPodRunning()
	if entry.Cause == journal.CauseOwnExit && code == 0 && c.Role == workload.Member {
		s.schedulePodRunning()
	}

	if c.notice != nil && (exit.stop != nil || exit.interrupted || exit.shuttingDown) {
		c.terminationMessage = noticeEntry(*c.notice).Message
	}
	interruption := exit.interruption(c.notice)
	if interruption != nil {
		s.pod.interruption = interruption
		c.terminationMessage = interruption.Message
	}
	// The pod is marked again at each exit, because Kubernetes removes the mark from a pod that lives on for 2 minutes.
	if s.pod.interruption != nil && (interruption != nil || c.notice != nil) && c.Role == workload.Member {
		s.markInterrupted(c, *s.pod.interruption)
	}
	s.run()
	return exit.reported
}

// classifyExit removes the container from the machine, and returns what is known about its exit.
func (s *Supervisor) classifyExit(c *container, code uint32) exitFacts {
	now := time.Now()
	exit := exitFacts{at: now, code: code, reported: code, shuttingDown: c.notice != nil && s.machine.ShuttingDown(now)}
	// A quick container can exit before its start has been reported.
	if c.state == nil {
		return exit
	}
	s.readMailbox(c)
	exit.phase = c.state.Phase()
	exit.signalledAt = c.state.SignalledAt()
	exit.podStopping = c.state.Stopping()
	exit.signalledFor = c.signalledFor
	exit.finished = c.state.Finished()
	exit.saidInterrupted = c.state.SaidUnfinished()
	if request, stopping := c.state.Stop(); stopping {
		exit.stop = &request
	}
	exit.interrupted = s.machine.Exit(now, c.state, code == 0)
	if exit.interrupted && code == 0 {
		exit.reported = c.policy.InterruptedExitCode
	}
	return exit
}

// markInterrupted makes the agent mark the pod as disrupted. The caller holds mu.
func (s *Supervisor) markInterrupted(c *container, interruption Interruption) {
	if c.notice != nil {
		interruption.StandingSource = c.notice.Source
	}
	s.marking++
	s.goCallAgent(c, func() {
		ctx, cancel := context.WithTimeout(s.ctx, patientAgentTimeout)
		defer cancel()
		if err := s.env.Agent.MarkPodInterrupted(ctx, c.Pod, interruption); err != nil {
			log.G(ctx).WithError(err).Warn("cannot mark the pod as disrupted")
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		s.marking--
		s.run()
	})
}

// schedulePodRunning follows a container's successful exit. The shim is not told whether that was an init container
// or the pod's last container. The pod goes on if another container starts, or if the sandbox is still there later.
func (s *Supervisor) schedulePodRunning() {
	var timer *time.Timer
	timer = time.AfterFunc(podEndDelay, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.pod.afterSuccess == timer && !s.machine.AnyStopRequested() {
			s.reportPodRunning()
			s.pod.reportedRunning = len(s.machine.Containers()) == 0
		}
	})
	s.pod.afterSuccess = timer
}

// reportPodRunning records that the last successful exit did not end the pod, unless that has been recorded already.
func (s *Supervisor) reportPodRunning() {
	if s.pod.afterSuccess != nil {
		s.cancelPodRunning()
		s.recordForPod(journal.Entry{Kind: journal.KindPodRunning, Message: "the pod is still running"})
	}
}

func (s *Supervisor) cancelPodRunning() {
	if s.pod.afterSuccess != nil {
		s.pod.afterSuccess.Stop()
	}
	s.pod.afterSuccess = nil
	s.pod.reportedRunning = false
}

// sandboxExited corrects the journal if kubelet was only slow to end a pod that had succeeded.
func (s *Supervisor) sandboxExited() {
	if s.pod.reportedRunning {
		s.recordForPod(journal.Entry{Kind: journal.KindPodEnded, Cause: journal.CauseOwnExit, Message: "the pod has ended"})
	}
	s.cancelPodRunning()
	s.pod.sandboxID = ""
}

func (s *Supervisor) recordForPod(entry journal.Entry) {
	s.record(&container{Container: workload.Container{Pod: s.pod.Pod}}, entry)
}

// WriteTerminationMessage waits for the calls to the agent about an exited container, and then writes the
// container's termination message. Kubelet learns of the exit only when the caller of this method has returned.
func (s *Supervisor) WriteTerminationMessage(id string) {
	s.mu.Lock()
	c := s.containers[id]
	s.mu.Unlock()
	if c == nil {
		return
	}
	c.agentCalls.Wait()

	s.mu.Lock()
	defer s.mu.Unlock()
	if message := cmp.Or(c.explanation, c.terminationMessage); message != "" && s.config.Mode == config.Enforce {
		s.logError(c, c.terminationMessagePath.write(linePrefix+message))
	}
}
