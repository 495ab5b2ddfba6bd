package checkpoint

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/gpuguard/gpuguard/hooks/checkpoint/saver"
	"github.com/gpuguard/gpuguard/hooks/notice"
	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/workload"
)

// rehearsalSource is the source of the notice that a rehearsal gives to one pod.
const rehearsalSource = "rehearsal"

// ContainerPlan says which of a container's processes would get the checkpoint signal.
type ContainerPlan struct {
	Name string
	// Signal is the name of the checkpoint signal. It is empty if the container has not opted in.
	Signal string
	// Awaited is true if the pod's stop would wait for the container's save.
	Awaited bool
	Choice  saver.Choice
}

// rehearsal collects the journal entries of a rehearsal.
type rehearsal struct{ entries []journal.Entry }

func (r *rehearsal) add(entry journal.Entry) {
	entry.Version = journal.Version
	entry.Time = time.Now().UTC()
	r.entries = append(r.entries, entry)
}

// Plan returns a plan for each running container. It returns nothing if the supervisor has another pod.
func (s *Supervisor) Plan(pod workload.Pod) (plans []ContainerPlan) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if pod.String() != s.pod.String() {
		return nil
	}
	for _, c := range s.running() {
		plan := ContainerPlan{Name: c.Name}
		if c.policy.Signal != 0 {
			plan.Signal = signalName(c.policy.Signal)
			plan.Choice = s.findSavers(c)
			usesGPU := slices.ContainsFunc(plan.Choice.Savers, func(p saver.Process) bool { return p.HasGPU })
			plan.Awaited = len(plan.Choice.Savers) > 0 && (usesGPU || !c.state.IsSecondary())
		}
		plans = append(plans, plan)
	}
	return plans
}

// Rehearse gives the pod a notice of its own, waits until its saves have ended, and
// returns the journal entries. If ctx ends first, the rehearsal still runs to its end.
func (s *Supervisor) Rehearse(ctx context.Context) ([]journal.Entry, error) {
	r := &rehearsal{}
	done, err := s.beginRehearsal(r)
	if err != nil {
		return nil, err
	}
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		<-done
		s.mu.Lock()
		defer s.mu.Unlock()
		s.rehearsal = nil
		s.machine.SetRehearsal(nil)
		s.run()
	}()
	select {
	case <-ended:
		return r.entries, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// beginRehearsal returns a channel that is closed when no container is saving any longer.
func (s *Supervisor) beginRehearsal(r *rehearsal) (<-chan struct{}, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.loadNotices()
	if err := s.checkRehearsal(); err != nil {
		return nil, err
	}
	now := time.Now()
	s.rehearsal = r
	s.machine.SetRehearsal(&notice.Notice{
		Source:   rehearsalSource,
		Reason:   "a rehearsal of the pod's checkpoint",
		Detail:   journal.DetailRehearsal,
		Raised:   now,
		Deadline: now.Add(s.running()[0].state.Timeout()),
	})
	done := s.when(func() bool { return !s.machine.AnySaving() })
	s.run()
	return done, nil
}

func (s *Supervisor) checkRehearsal() error {
	running := s.running()
	isBusy := func(c *container) bool {
		_, stopping := c.state.Stop()
		return stopping || c.notice != nil
	}
	switch {
	case s.config.Mode != config.Enforce:
		return fmt.Errorf("checkpoint.mode is %q, so no signal is sent", s.config.Mode)
	case !slices.ContainsFunc(running, func(c *container) bool { return c.policy.Signal != 0 }):
		return errors.New("no running container has opted in with the annotation " + config.AnnotationPrefix + "checkpoint-signal")
	case s.rehearsal != nil:
		return errors.New("another rehearsal is in progress")
	case slices.ContainsFunc(running, isBusy):
		return errors.New("the pod is stopping or has had a notice")
	default:
		return nil
	}
}
