package checkpoint

import (
	"fmt"
	"syscall"
	"time"

	"github.com/gpuguard/gpuguard/hooks/notice"
	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/journal"
)

var (
	epoch       = time.Unix(1_000_000, 0)
	actionNames = map[actionKind]string{actSignal: "signal", actRearm: "rearm", actTell: "tell", actShutdown: "shutdown", actTimeout: "timeout", actForward: "stop", actHold: "hold", actKill: "kill"}
)

// sim drives a machine as the supervisor does, on a clock of its own.
type sim struct {
	machine

	now time.Time
	// deaf holds the workloads in which nothing catches the checkpoint signal.
	deaf    map[*containerState]bool
	log     []string
	delayed bool
	// observe sees each action, if it is set.
	observe func(action)
}

func newSim() *sim { return &sim{now: epoch, deaf: map[*containerState]bool{}} }

// saver adds an opted-in container of a pod with 120 s of grace.
func (s *sim) saver(id string, edits ...func(*config.CheckpointPolicy)) *containerState {
	policy := config.DefaultAnnotations().Checkpoint
	policy.Signal = syscall.SIGUSR1
	for _, edit := range edits {
		edit(&policy)
	}
	return s.start(id, policy, 120*time.Second)
}

func (s *sim) plain(id string) *containerState {
	return s.saver(id, func(p *config.CheckpointPolicy) { p.Signal = 0 })
}

func (s *sim) settle() {
	for actions := s.advance(s.now); len(actions) > 0; actions = s.advance(s.now) {
		for _, a := range actions {
			if s.observe != nil {
				s.observe(a)
			}
			if a.kind == actSignal && !s.deaf[a.container] {
				s.signalled(s.now, a, true, a.container.id == "go")
			}
			if name := actionNames[a.kind]; name != "" {
				s.note(name + " " + a.container.id)
			}
		}
	}
	if s.delayed && !s.delaysShutdown {
		s.note("release")
	}
	s.delayed = s.delaysShutdown
}

// at lets time pass until a number of seconds from the start, and then makes events happen.
func (s *sim) at(seconds float64, events ...func()) {
	until := epoch.Add(time.Duration(seconds * float64(time.Second)))
	for s.settle(); !s.wake.IsZero() && !s.wake.After(until); s.settle() {
		s.now = s.wake
	}
	s.now = until
	for _, event := range events {
		event()
		s.settle()
	}
}

// stop is a request whose hold is known at once.
func (s *sim) stop(j *containerState, grace, hold time.Duration) func() {
	return func() {
		s.requestStop(j, stop{signal: syscall.SIGTERM, at: s.now, grace: grace, hasStopHandler: !s.deaf[j], hold: hold, assessed: true})
	}
}

func (s *sim) evict(j *containerState) func() { return s.stop(j, evictionGrace, 90*time.Second) }
func (s *sim) kill(j *containerState) func()  { return func() { s.requestKill(s.now, j) } }
func (s *sim) says(j *containerState) func()  { return func() { s.done(j, false) } }
func (s *sim) exits(j *containerState) func() { return func() { s.exit(s.now, j, true) } }
func (s *sim) withdraw()                      { s.notices = nil }

func (s *sim) notify(left time.Duration) func() {
	return func() { s.notices = []notice.Notice{{Source: "test", Raised: s.now, Deadline: s.now.Add(left)}} }
}

func (s *sim) shutDown(left time.Duration) func() {
	return func() {
		s.stopsOnShutdown = true
		s.notices = append(s.notices, notice.Notice{Source: "logind", Detail: journal.DetailNodeShutdown, Raised: s.now, Deadline: s.now.Add(left)})
	}
}

// stopAgain logs the signal where the supervisor would pass it on itself.
func (s *sim) stopAgain(j *containerState, signal syscall.Signal) func() {
	return func() {
		if s.repeatStop(s.now, j, signal, 30*time.Second) {
			s.note("again " + j.id)
		}
	}
}

func (s *sim) note(text string) {
	s.log = append(s.log, fmt.Sprintf("%g %s", s.now.Sub(epoch).Seconds(), text))
}

func (s *sim) warn() { s.notices = []notice.Notice{{Source: "test", Raised: s.now}} }
