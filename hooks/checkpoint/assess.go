package checkpoint

import (
	"slices"

	"github.com/gpuguard/gpuguard/hooks/checkpoint/saver"
	"github.com/gpuguard/gpuguard/hooks/checkpoint/sequence"
)

// investigateStop asks the agent about a stop in the background. With the answers it decides
// on the hold, if enforcing is true, and explains the stop. The caller holds mu.
func (s *Supervisor) investigateStop(c *container, facts stopFacts, enforcing bool) {
	// The log is opened and the memory is measured now, because the container may exit at its first signal.
	var pipe logPipe
	if enforcing {
		pipe = openLog(c.logPath)
	}
	if facts.pressure.memory {
		facts.memoryUsed = podWorkingSet(c)
	}
	timeout := agentTimeout
	if enforcing && s.pod.policy.Signal != 0 {
		timeout = patientAgentTimeout
	}

	s.goCallAgent(c, func() {
		defer pipe.close()
		facts.info = askAgent(s.ctx, timeout, c.Pod, s.env.Agent.PodStopping)
		facts.probed = slices.Contains(facts.info.Probed, c.Name)
		measureDisk := func() { facts.diskUsage = askAgent(s.ctx, 2*agentTimeout, c.Pod, s.env.Agent.PodDiskUsage) }

		measureFirst := facts.mayExceedStorageLimit() && !facts.evictedForPressure()
		if measureFirst {
			measureDisk()
		}
		if enforcing {
			s.assess(c, facts)
		}
		if !measureFirst && (facts.mayExceedStorageLimit() || facts.evictedForDisk()) {
			measureDisk()
		}
		s.explainStop(c, facts, pipe)
	})
}

// assess takes mu, and tells the machine what has become known about a stop.
func (s *Supervisor) assess(c *container, facts stopFacts) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if cause, detail := facts.cause(); cause != "" {
		c.stopCause, c.stopDetail = cause, detail
	}

	assessment := sequence.Assessment{Hold: facts.holdLimit()}
	for _, other := range s.running() {
		if !facts.wholePodStops() || !other.state.SavesOnStop() {
			continue
		}
		choice := s.findSavers(other)
		switch {
		case len(choice.Savers) == 0:
		case slices.Contains(facts.info.Delayed, other.Name):
			assessment.Awaited = append(assessment.Awaited, other.state)
		case maySignalEarly(other, choice):
			other.stopCause, other.stopDetail = c.stopCause, c.stopDetail
			assessment.SignalNow = append(assessment.SignalNow, other.state)
		}
	}
	s.machine.Assess(c.state, assessment)
	s.repost(c)
	s.run()
}

// maySignalEarly reports whether a container may get the checkpoint signal before kubelet stops it. A signal such
// as SIGTERM would end a native sidecar that the other containers still need, so it requires evidence of a workload.
func maySignalEarly(c *container, choice saver.Choice) bool {
	if !saver.Terminates(c.policy.Signal) || len(c.policy.Containers) > 0 {
		return true
	}
	isWorkload := func(p saver.Process) bool { return p.HasGPU || choice.InNestedContainer(p) }
	return slices.ContainsFunc(choice.Savers, isWorkload)
}

// explainStop takes mu, and tells the pod's owner about a stop that the owner did not ask for.
func (s *Supervisor) explainStop(c *container, facts stopFacts, pipe logPipe) {
	entry, explained := facts.explain()
	if !explained {
		return
	}
	pipe.write(entry.Message)

	s.mu.Lock()
	defer s.mu.Unlock()
	c.explanation = entry.Message
	if entry.Cause != "" {
		c.stopCause, c.stopDetail = entry.Cause, entry.Detail
	}
	s.record(c, entry)
	s.repost(c)
}
