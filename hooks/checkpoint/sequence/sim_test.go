package sequence

import (
	"fmt"
	"syscall"
	"time"

	"github.com/gpuguard/gpuguard/hooks/notice"
	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/journal"
)

const second = time.Second

var (
	epoch       = time.Unix(1_000_000, 0)
	actionNames = map[ActionKind]string{
		SendCheckpointSignal: "signal",
		ReportNotice:         "tell",
		ReportNoticeEnd:      "notice-end",
		ReportNoStop:         "no-stop",
		BeginShutdownStop:    "shutdown",
		ReportTimeout:        "timeout",
		SendStopSignal:       "stop",
		ReportHold:           "hold",
		SendKill:             "kill",
	}
)

// sim drives a machine as the supervisor does, with a simulated clock.
// A container with the ID "go" has processes that may be ignoring the signal.
type sim struct {
	Machine

	now time.Time
	// noHandler has the containers in which no process catches any signal.
	noHandler  map[*Container]bool
	log        []string
	neededNode bool
	// observe, if it is set, is called for each action before the action is performed.
	observe func(Action)
}

func newSim() *sim {
	return &sim{Machine: Machine{node: Node{Enforcing: true}}, now: epoch, noHandler: map[*Container]bool{}}
}

func withSIGTERM(o *Options) { o.Policy.Signal = syscall.SIGTERM }
func withGPUs(o *Options)    { o.HasGPUs = true }
func onWarning(o *Options)   { o.Policy.OnWarning = true }

func withTimeout(timeout time.Duration) func(*Options) {
	return func(o *Options) { o.Policy.Timeout = timeout }
}

// saver starts a container that has opted in, in a pod with 120 s of grace.
func (s *sim) saver(id string, edits ...func(*Options)) *Container {
	options := Options{ID: id, Policy: config.DefaultAnnotations().Checkpoint, PodGrace: 120 * second}
	options.Policy.Signal = syscall.SIGUSR1
	for _, edit := range edits {
		edit(&options)
	}
	return s.Start(s.now, options)
}

// plain starts a container that has not opted in.
func (s *sim) plain(id string) *Container {
	return s.saver(id, func(o *Options) { o.Policy.Signal = 0 })
}

// settle performs all actions that are due.
func (s *sim) settle() {
	for actions := s.Advance(s.now); len(actions) > 0; actions = s.Advance(s.now) {
		for _, a := range actions {
			if s.observe != nil {
				s.observe(a)
			}
			if a.Kind == SendCheckpointSignal && !s.noHandler[a.Container] {
				s.Signalled(s.now, a, Delivery{GetsStopSignal: true, Uncertain: a.Container.ID() == "go"})
			}
			if name := actionNames[a.Kind]; name != "" {
				s.note(name + " " + a.Container.ID())
			}
		}
	}
	needsNode := s.NeedsNode() && s.node.StopOnShutdown
	if s.neededNode && !needsNode {
		s.note("release")
	}
	s.neededNode = needsNode
}

// at lets time pass until the given number of seconds after the start, and then makes the events happen.
func (s *sim) at(seconds float64, events ...func()) {
	until := epoch.Add(time.Duration(seconds * float64(second)))
	for s.settle(); !s.wake.IsZero() && !s.wake.After(until); s.settle() {
		s.now = s.wake
	}
	s.now = until
	for _, event := range events {
		event()
		s.settle()
	}
}

// stop is a stop request whose hold is known at once.
func (s *sim) stop(c *Container, grace, hold time.Duration) func() {
	return func() {
		s.RequestStop(c, StopRequest{
			Signal: syscall.SIGTERM, At: s.now, Grace: grace, HasHandler: !s.noHandler[c], Hold: hold, Assessed: true,
		})
	}
}

// stopUnassessed is a stop request that needs a call of assess.
func (s *sim) stopUnassessed(c *Container, grace, hold time.Duration) func() {
	return func() {
		s.stop(c, grace, hold)()
		c.stop.Assessed = false
	}
}

func (s *sim) assess(c *Container, assessment Assessment) func() {
	return func() { s.Assess(c, assessment) }
}

// stopAwaiting is a stop request that waits for the preStop hook of another container.
func (s *sim) stopAwaiting(c *Container, grace, hold time.Duration, awaited *Container) func() {
	return func() {
		s.stop(c, grace, hold)()
		s.Assess(c, Assessment{Hold: hold, Awaited: []*Container{awaited}})
	}
}

func (s *sim) evict(c *Container) func()      { return s.stop(c, EvictionGrace, 90*second) }
func (s *sim) kill(c *Container) func()       { return func() { s.RequestKill(s.now, c) } }
func (s *sim) answers(c *Container) func()    { return s.writes(c, NoWord) }
func (s *sim) exits(c *Container) func()      { return func() { s.Exit(s.now, c, true) } }
func (s *sim) saversExit(c *Container) func() { return func() { s.SaversExited(s.now, c) } }
func (s *sim) withdraw()                      { s.node.Notices = nil }
func (s *sim) warn()                          { s.node.Notices = []notice.Notice{{Source: "test", Raised: s.now}} }

func (s *sim) writes(c *Container, word Word) func() { return func() { s.Answer(s.now, c, word) } }

func (s *sim) notify(left time.Duration) func() {
	return func() { s.node.Notices = []notice.Notice{{Source: "test", Raised: s.now, Deadline: s.now.Add(left)}} }
}

func (s *sim) shutDown(left time.Duration) func() {
	return func() {
		s.node.StopOnShutdown = true
		shutdown := notice.Notice{Source: "logind", Detail: journal.DetailNodeShutdown, Raised: s.now, Deadline: s.now.Add(left)}
		s.node.Notices = append(s.node.Notices, shutdown)
	}
}

// stopAgain repeats a stop request, and logs the signal if the supervisor would send it.
func (s *sim) stopAgain(c *Container, signal syscall.Signal) func() {
	return func() {
		if s.RepeatStop(s.now, c, signal, 30*second) {
			s.note("again " + c.ID())
		}
	}
}

func (s *sim) note(text string) {
	s.log = append(s.log, fmt.Sprintf("%g %s", s.now.Sub(epoch).Seconds(), text))
}
