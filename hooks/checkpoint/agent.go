package checkpoint

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/containerd/log"

	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/workload"
)

// agentTimeout ends each call to the agent well inside an eviction's grace.
const agentTimeout = time.Second

// Agent is the supervisor's way to Kubernetes. No signal waits for it.
type Agent interface {
	// PodStopping reports a stop, and returns what is known of it.
	PodStopping(context.Context, workload.Pod) (PodStopInfo, error)
	// PodDiskUsage measures what the pod has written to the node's disk.
	PodDiskUsage(context.Context, workload.Pod) (PodUsage, error)
	// MarkPodInterrupted marks the pod as disrupted.
	MarkPodInterrupted(ctx context.Context, pod workload.Pod, message string) error
}

// PodStopInfo is what the API server says of a stopping pod. The zero value is no answer.
type PodStopInfo struct {
	Deletion Deletion
	// Cause is empty while Kubernetes has stated none, and Statement is its words.
	Cause     journal.Cause
	Detail    journal.Detail
	Statement string
	// Delayed names the containers whose stop comes only after their preStop hook.
	Delayed       []string
	StorageLimits []string
}

// PodUsage is how much of the disk or the memory a pod takes. The zero value is unknown.
type PodUsage struct {
	Bytes int64
	// Partial means at least this much.
	Partial bool
}

// queryAgent asks the agent about a stop in the background, settles the hold and
// explains the stop. The caller holds mu.
func (s *Supervisor) queryAgent(c *container, hold holdInputs, enforcing bool) {
	// Both are taken now, since the container may exit at its first signal.
	var pipe logPipe
	if enforcing {
		pipe = openLog(c.logPath)
	}
	stopCtx := stopContext{podGrace: c.Grace, hadNotice: c.notice != nil}
	if c.pressure.memory && c.group != nil {
		if pod, found := c.group.PodParent(c.Pod.UID); found {
			stopCtx.usage.Bytes = pod.WorkingSet()
		}
	}
	s.report(c, func() {
		defer pipe.close()
		stopCtx.stopInfo = callAgent(s.ctx, c.Pod, s.env.Agent.PodStopping)
		hold.deletion = stopCtx.stopInfo.Deletion
		if stopCtx.holdInputs = hold; enforcing {
			s.assess(c, stopCtx)
		}
		if stopCtx.concernsDisk() {
			stopCtx.usage = callAgent(s.ctx, c.Pod, s.env.Agent.PodDiskUsage)
		}
		if entry, worthIt := stopCtx.explain(); worthIt {
			pipe.write(entry.Message)
			s.mu.Lock()
			defer s.mu.Unlock()
			c.explanation = entry.Message
			s.record(c, entry)
			s.repost(c)
		}
	})
}

// report runs a talk with the agent that both the container's end and the shim's wait for.
func (s *Supervisor) report(c *container, talk func()) {
	c.reports.Add(1)
	s.reports.Go(func() {
		defer c.reports.Done()
		talk()
	})
}

// markInterrupted has the agent mark the pod as disrupted. The caller holds mu.
func (s *Supervisor) markInterrupted(c *container) {
	message := s.interruption
	s.marking++
	s.report(c, func() {
		ctx, cancel := context.WithTimeout(s.ctx, 2*agentTimeout)
		defer cancel()
		if err := s.env.Agent.MarkPodInterrupted(ctx, c.Pod, message); err != nil {
			log.G(ctx).WithError(err).Warn("cannot mark the pod as disrupted")
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		s.marking--
		s.releaseShutdown()
	})
}

func callAgent[T any](ctx context.Context, pod workload.Pod, call func(context.Context, workload.Pod) (T, error)) T {
	ctx, cancel := context.WithTimeout(ctx, agentTimeout)
	defer cancel()
	answer, err := call(ctx, pod)
	if err != nil {
		log.G(ctx).WithError(err).Debug("no word from the agent on the stop")
	}
	return answer
}

func (s *Supervisor) assess(c *container, stopCtx stopContext) {
	s.mu.Lock()
	defer s.mu.Unlock()
	var awaited []*containerState
	// A failed probe stops one container, and no other stop follows.
	if stopCtx.evicted() || stopCtx.deletion == DeletionRequested {
		awaited = slices.DeleteFunc(slices.Clone(s.machine.containers), func(j *containerState) bool {
			other := s.containers[j.id]
			return !slices.Contains(stopCtx.stopInfo.Delayed, other.Name) || !j.savesOnStop() || !s.wouldSave(other)
		})
	}
	c.stopInfo = stopCtx.stopInfo
	s.machine.assess(c.state, stopCtx.limit(), awaited...)
	s.repost(c)
	s.run()
}

// repost brings what a workload has been told up to date.
func (s *Supervisor) repost(c *container) {
	if j := c.state; j.phase != armed && c.exitCode == nil {
		s.post(c, action{notice: j.notice, deadline: j.announced})
	}
}

// WriteTerminationMessage leaves what the owner of an exited container should find. Kubelet
// hears of the exit only when the call that this is made from has returned.
func (s *Supervisor) WriteTerminationMessage(id string) {
	s.mu.Lock()
	c := s.containers[id]
	s.mu.Unlock()
	if c == nil {
		return
	}
	c.reports.Wait()
	s.mu.Lock()
	defer s.mu.Unlock()
	if message := cmp.Or(c.explanation, c.terminationMessage); message != "" && s.config.Mode == config.Enforce {
		s.logError(c, c.terminationMessagePath.write(linePrefix+message))
	}
}
