// Package checkpoint runs a pod's stop sequence: it tells workloads to save, gives
// them time, and records what happened.
//
// The decisions are pure: the machine (state.go, machine.go, advance.go,
// notices.go), the choice of processes (target.go), the hold (hold.go) and the
// explanation of a stop (explain.go). The [Supervisor] feeds them events and
// carries out what they ask for.
package checkpoint

import (
	"context"
	"fmt"
	"sync"
	"syscall"
	"time"

	"github.com/containerd/log"
	specs "github.com/opencontainers/runtime-spec/specs-go"

	"github.com/gpuguard/gpuguard/hooks/notice"
	"github.com/gpuguard/gpuguard/internal/cgroup"
	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/eviction"
	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/workload"
)

// Env is the world around a [Supervisor].
type Env struct {
	Config     func() config.Checkpoint
	NodeConfig func() eviction.NodeConfig
	Notices    notice.Store
	// Record must not block.
	Record func(journal.Entry)
	// Kill sends a signal to a container's main process, as containerd's runc shim would.
	Kill func(ctx context.Context, id string, signal syscall.Signal) error
	// Resume thaws a paused container. Without it, one stays paused.
	Resume func(ctx context.Context, id string) error
	Agent  Agent
}

// Supervisor runs the stop sequence of the containers of one shim.
type Supervisor struct {
	// ctx outlives the calls that start a sequence.
	ctx context.Context
	env Env
	// reports counts the calls to the agent that are under way.
	reports sync.WaitGroup

	// mu guards the fields below, and the fields of each container. It is never held across
	// a call to runc or the agent. It is held while the config file, the notices and /proc
	// are read, and while notice.json is written.
	//
	// Lock order: the shim may hold its service lock when it takes mu. Env.Config and
	// Env.Record take their own locks under mu, and must not call the Supervisor.
	mu         sync.Mutex
	machine    machine
	containers map[string]*container
	timer      *time.Timer
	// config is read again for each event.
	config config.Checkpoint
	// actsOnNotices is the pod's, so it holds for containers that get no signal too.
	actsOnNotices bool
	// interruption is set once a notice has cost one of the pod's workloads its run.
	interruption string
	// marking counts the calls that mark the pod for it, which need the agent to stay.
	marking int
	// shutdownWaiters are closed once the pod no longer delays a shutdown.
	shutdownWaiters []chan struct{}
}

// container is what the supervisor knows of a container beside the machine's state.
type container struct {
	workload.Container
	policy                 config.CheckpointPolicy
	logPath                string
	mailbox                *mailbox
	terminationMessagePath terminationMessagePath

	pid   int
	group *cgroup.Group
	// state is nil until the container starts.
	state *containerState
	// savers are the processes that got the checkpoint signal.
	savers   []process
	pressure evidence
	stopInfo PodStopInfo
	// notice is the first with a deadline that the container has heard of.
	notice *notice.Notice
	// explanation is that of the stop, if it has one.
	explanation string
	// terminationMessage is set when the container exits.
	terminationMessage string
	// reports counts the calls to the agent about this container that are under way.
	reports         sync.WaitGroup
	oomKill, paused bool
	// exitCode is what containerd is told, once the container has exited.
	exitCode *uint32
}

// NewSupervisor returns a supervisor with no containers.
func NewSupervisor(ctx context.Context, env Env) *Supervisor {
	return &Supervisor{ctx: ctx, env: env, containers: map[string]*container{}}
}

// CreateOptions is a container that is about to be created.
type CreateOptions struct {
	Container workload.Container
	Policy    config.CheckpointPolicy
	Spec      *specs.Spec
	Bundle    string
	// LogPath is the FIFO that carries the container's error output.
	LogPath string
}

// Admit refuses work that would only be interrupted: a pod, or a container,
// that acts on notices, while one is imminent. In a shutdown the pod's other
// containers are stopped too, and so are not started again.
func (s *Supervisor) Admit(c CreateOptions) error {
	covered := c.Policy.Covers(c.Container.Name) || c.Container.Role == workload.Sandbox
	if c.Policy.Signal == 0 || !c.Policy.OnNotice || s.env.Config().Mode != config.Enforce {
		return nil
	}
	for _, n := range s.listNotices() {
		if n.Imminent(time.Now()) && (covered || n.IsShutdown()) {
			return fmt.Errorf("not starting on a node that goes away at %s (%s: %q)", n.Deadline.UTC().Format(time.RFC3339), n.Source, n.Reason)
		}
	}
	return nil
}

// Add takes on a container, and edits the spec of one whose pod has opted in. The
// signal matters more than the mailbox, so a lack of one only gets logged.
func (s *Supervisor) Add(ctx context.Context, opts CreateOptions) {
	enforcing := s.env.Config().Mode == config.Enforce
	actsOnNotices := opts.Policy.Signal != 0 && opts.Policy.OnNotice
	if enforcing && actsOnNotices {
		outliveAgent(opts.Spec)
	}
	if opts.Container.Role == workload.Sandbox {
		return
	}
	c := &container{Container: opts.Container, policy: opts.Policy, logPath: opts.LogPath, terminationMessagePath: terminationMessagePathOf(opts.Spec)}
	if !c.policy.Covers(c.Name) {
		c.policy.Signal = 0
	}
	if enforcing && c.policy.Signal != 0 {
		giveLaunchersTime(opts.Spec, max(c.Grace, c.policy.Timeout))
		var err error
		if !canMountMailbox(opts.Spec) {
			log.G(ctx).Warn("a read-only or bidirectional volume on /run keeps " + mailboxMount + " out of the container")
		} else if c.mailbox, err = openMailbox(opts.Bundle); err != nil {
			log.G(ctx).WithError(err).Error("cannot make the container's " + mailboxMount)
		} else {
			opts.Spec.Mounts = append(opts.Spec.Mounts, c.mailbox.mount())
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.actsOnNotices = s.actsOnNotices || actsOnNotices
	s.containers[c.ID] = c
}

// Started begins to supervise a container. Without a cgroup its processes
// cannot be found, and it stops as it would under containerd's runc shim.
func (s *Supervisor) Started(id string, pid int, group *cgroup.Group) {
	s.mu.Lock()
	defer s.mu.Unlock()
	c := s.containers[id]
	if c == nil || c.exitCode != nil {
		return
	}
	c.pid, c.group = pid, group
	c.state = s.machine.start(id, c.policy, c.Grace)
	if c.mailbox != nil {
		go s.listen(c)
	}
	// A far notice may already be up, and has to be scheduled against.
	s.loadNotices()
	s.machine.skipExistingNotices(time.Now(), c.state)
	s.run()
}

// Paused notes that a container has been frozen or thawed.
func (s *Supervisor) Paused(id string, paused bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if c := s.containers[id]; c != nil {
		c.paused = paused
	}
}

// Remove forgets a container that has exited, or was never created.
func (s *Supervisor) Remove(id string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if c := s.containers[id]; c != nil && c.mailbox != nil {
		_ = c.mailbox.fifo.Close()
	}
	delete(s.containers, id)
}

// ReadNotices acts on the stored notices, and returns how many containers it signalled.
func (s *Supervisor) ReadNotices() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.loadNotices()
	return s.run()
}

// AwaitShutdown acts on the stored notices, and returns once the pod needs no more of a shutdown's time.
func (s *Supervisor) AwaitShutdown(ctx context.Context) error {
	released := make(chan struct{})
	s.mu.Lock()
	s.shutdownWaiters = append(s.shutdownWaiters, released)
	s.loadNotices()
	s.run()
	s.mu.Unlock()
	select {
	case <-released:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (s *Supervisor) releaseShutdown() {
	if s.machine.delaysShutdown || s.marking > 0 {
		return
	}
	for _, released := range s.shutdownWaiters {
		close(released)
	}
	s.shutdownWaiters = nil
}

func (s *Supervisor) loadNotices() {
	s.config, s.machine.notices = s.env.Config(), s.listNotices()
	s.machine.stopsOnShutdown = s.actsOnNotices && s.config.Mode == config.Enforce
}

// Wait waits until the agent has been told of every stop.
func (s *Supervisor) Wait() { s.reports.Wait() }

func (s *Supervisor) listNotices() []notice.Notice {
	notices, err := s.env.Notices.List()
	if err != nil {
		log.G(s.ctx).WithError(err).Error("cannot read a notice")
	}
	return notices
}

// mailboxPause keeps a workload that floods its FIFO from using a core that is not its own.
const mailboxPause = 10 * time.Millisecond

func (s *Supervisor) listen(c *container) {
	for c.mailbox.await() {
		s.mu.Lock()
		// Running for every write would let a flood of them put off the timer.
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
	wrote, finished := c.mailbox.take()
	if !wrote || !s.machine.done(c.state, finished) {
		return false
	}
	s.record(c, doneEntry(c.state, time.Now()))
	return true
}

func (s *Supervisor) record(c *container, entry journal.Entry) {
	entry.Pod, entry.Container = c.Pod, c.Name
	s.env.Record(entry)
}
