// Package checkpoint runs a pod's stop sequence: it tells jobs to save, gives
// them time, and records what happened.
//
// The decisions are pure: the machine (state.go, machine.go, advance.go), the
// choice of processes (target.go) and the hold (hold.go). The [Supervisor]
// feeds them events and carries out what they ask for.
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
	"github.com/gpuguard/gpuguard/internal/annotation"
	"github.com/gpuguard/gpuguard/internal/cgroup"
	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/node"
	"github.com/gpuguard/gpuguard/internal/workload"
)

// Env is the world around a [Supervisor].
type Env struct {
	Settings func() config.Checkpoint
	Facts    func() node.Facts
	Notices  notice.Board
	// Record must not block.
	Record func(journal.Entry)
	// Kill sends a signal to a container's main process, as stock containerd would.
	Kill func(ctx context.Context, id string, signal syscall.Signal) error
	// ReportStop tells the agent of a stop, and returns what it knows of the pod.
	ReportStop func(context.Context, workload.Pod) Deletion
}

// Supervisor runs the stop sequence of the containers of one shim.
type Supervisor struct {
	// ctx outlives the calls that start a sequence.
	ctx context.Context
	env Env
	// reports counts the calls to the agent that are under way.
	reports sync.WaitGroup

	// mu guards all that follows, and the containers' fields. It is never held
	// across a call to runc or the agent.
	mu         sync.Mutex
	machine    machine
	containers map[string]*container
	timer      *time.Timer
}

// container is what the supervisor knows of a container beside the machine's state.
type container struct {
	workload.Container
	policy  annotation.Checkpoint
	logPath string
	mailbox *mailbox

	pid   int
	group *cgroup.Group
	// job is nil until the container starts.
	job *job
	// savers are the processes that got the checkpoint signal.
	savers   []process
	pressure pressure
	oomKill  bool
	// exitCode is what containerd is told, once the container has exited.
	exitCode *uint32
}

// NewSupervisor returns a supervisor with no containers.
func NewSupervisor(ctx context.Context, env Env) *Supervisor {
	return &Supervisor{ctx: ctx, env: env, containers: map[string]*container{}}
}

// Creation is a container that is about to be created.
type Creation struct {
	Container workload.Container
	Policy    annotation.Checkpoint
	Spec      *specs.Spec
	Bundle    string
	// LogPath is the FIFO that carries the container's error output.
	LogPath string
}

// Admit refuses work that would only be interrupted: a pod, or a container,
// that acts on notices, while one is imminent.
func (s *Supervisor) Admit(c Creation) error {
	covered := c.Policy.Covers(c.Container.Name) || c.Container.Role == workload.Sandbox && c.Policy.Signal != 0
	if !covered || !c.Policy.OnNotice || s.env.Settings().Mode != config.Enforce {
		return nil
	}
	for _, n := range s.listNotices() {
		if n.Imminent(time.Now()) {
			return fmt.Errorf("not starting on a node that goes away at %s (%s: %q)", n.Deadline.UTC().Format(time.RFC3339), n.Source, n.Reason)
		}
	}
	return nil
}

// Add takes on a container, and mounts its mailbox if it has opted in. The
// signal matters more than the mailbox, so a lack of one only gets logged.
func (s *Supervisor) Add(ctx context.Context, creation Creation) {
	c := &container{Container: creation.Container, policy: creation.Policy, logPath: creation.LogPath}
	if !c.policy.Covers(c.Name) {
		c.policy.Signal = 0
	}
	if c.policy.Signal != 0 && s.env.Settings().Mode == config.Enforce {
		var err error
		if !canMountMailbox(creation.Spec) {
			log.G(ctx).Warn("a read-only or bidirectional volume on /run keeps " + mailboxMount + " out of the container")
		} else if c.mailbox, err = openMailbox(creation.Bundle); err != nil {
			log.G(ctx).WithError(err).Error("cannot make the container's " + mailboxMount)
		} else {
			creation.Spec.Mounts = append(creation.Spec.Mounts, c.mailbox.mount())
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.containers[c.ID] = c
}

// Started begins to supervise a container. Without a cgroup its processes
// cannot be found, and it stops as on stock containerd.
func (s *Supervisor) Started(id string, pid int, group *cgroup.Group) {
	s.mu.Lock()
	defer s.mu.Unlock()
	c := s.containers[id]
	if c == nil || c.exitCode != nil {
		return
	}
	c.pid, c.group = pid, group
	c.job = s.machine.start(id, c.policy, c.Grace)
	if c.policy.Signal == 0 {
		return
	}
	if c.mailbox != nil {
		go s.listen(c)
	}
	// A far notice may already be up, and has to be scheduled against.
	s.machine.notices = s.listNotices()
	s.run()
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

// ReadNotices acts on the board, and returns how many containers it signalled.
func (s *Supervisor) ReadNotices() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.machine.notices = s.listNotices()
	return s.run()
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

func (s *Supervisor) listen(c *container) {
	for c.mailbox.await() {
		s.mu.Lock()
		// Running for every write would let a flood of them put off the timer.
		if s.readMailbox(c) {
			s.run()
		}
		s.mu.Unlock()
	}
}

// readMailbox reports whether the job has ended its save.
func (s *Supervisor) readMailbox(c *container) bool {
	if c.mailbox == nil {
		return false
	}
	wrote, finished := c.mailbox.take()
	if !wrote || !s.machine.done(c.job, finished) {
		return false
	}
	s.record(c, doneEntry(c.job, time.Now()))
	return true
}

func (s *Supervisor) record(c *container, entry journal.Entry) {
	entry.Pod, entry.Container = c.Pod, c.Name
	s.env.Record(entry)
}
