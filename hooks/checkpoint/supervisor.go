// Package checkpoint runs a pod's stop sequence: it tells workloads to save, gives
// them time, and records what happened.
//
// The decisions are pure: the state machine (package sequence), the choice of processes
// (package saver), the hold (hold.go, headroom.go) and the explanation of a stop (explain.go).
// The [Supervisor] gives them events and performs the actions that they ask for.
package checkpoint

import (
	"context"
	"sync"
	"syscall"
	"time"

	"github.com/containerd/log"
	specs "github.com/opencontainers/runtime-spec/specs-go"

	"github.com/gpuguard/gpuguard/hooks/checkpoint/saver"
	"github.com/gpuguard/gpuguard/hooks/checkpoint/sequence"
	"github.com/gpuguard/gpuguard/hooks/notice"
	"github.com/gpuguard/gpuguard/internal/cgroup"
	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/eviction"
	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/workload"
)

// Env is what a [Supervisor] needs from the shim and the node.
type Env struct {
	Config     func() config.Checkpoint
	NodeConfig func() eviction.NodeConfig
	// Observe measures the node's free memory and disk space.
	Observe func(eviction.NodeConfig) []eviction.Observation
	Notices notice.Store
	// Record must not block.
	Record func(journal.Entry)
	// Kill sends a signal to a container's main process, as containerd's runc shim would.
	Kill func(ctx context.Context, id string, signal syscall.Signal) error
	// Resume thaws a paused container.
	Resume func(ctx context.Context, id string) error
	Agent  Agent
}

// Supervisor runs the stop sequence of the containers of one shim.
type Supervisor struct {
	// ctx outlives the calls that start a sequence.
	ctx context.Context
	env Env
	// agentCalls counts the calls to the agent that are in progress.
	agentCalls sync.WaitGroup

	// mu guards the fields below, and the fields of each container. It is never held across
	// a call to runc or the agent. It is held while the config file, the notices and /proc
	// are read, and while notice.json is written.
	//
	// Lock order: the shim may hold its service lock when it takes mu. Env.Config and
	// Env.Record take their own locks under mu, and must not call the Supervisor.
	mu         sync.Mutex
	machine    sequence.Machine
	containers map[string]*container
	timer      *time.Timer
	// config is read again for each event.
	config  config.Checkpoint
	notices []notice.Notice

	pod podState
	// holdWatch is nil unless the pod's SIGKILL may be held.
	holdWatch *headroomWatch
	// marking counts the calls that mark the pod as disrupted. The agent must not exit before they return.
	marking int
	// waiters are called after each run of the machine, until they return true.
	waiters []func() bool
	// rehearsal is nil unless a rehearsal is in progress.
	rehearsal *rehearsal
}

// podState is what the supervisor knows about the pod as a whole.
type podState struct {
	workload.Pod

	sandboxID string
	// policy applies to the pod. It has a signal even if checkpoint-containers leaves some containers out.
	policy config.CheckpointPolicy
	// exited has the last exit of each container, by name.
	exited map[string]ContainerStatus
	// interruption is set once one of the pod's workloads has been interrupted.
	interruption *Interruption

	// afterSuccess is pending from a container's successful exit until it is clear whether the pod goes on.
	afterSuccess *time.Timer
	// reportedRunning is true if the journal says that the pod goes on, although no container was running.
	reportedRunning bool
}

func (p podState) actsOnNotices() bool { return p.policy.Signal != 0 && p.policy.OnNotice }

// container is what the supervisor knows about a container, in addition to the machine's state.
type container struct {
	workload.Container

	policy                 config.CheckpointPolicy
	hasGPUs                bool
	logPath                string
	mailbox                *mailbox
	terminationMessagePath terminationMessagePath

	pid   int
	group *cgroup.Group
	// state is nil until the container starts.
	state *sequence.Container
	// savers are the signalled processes whose exit ends the save.
	savers []saver.Process
	// signalledFor is the notice or the warning that the last checkpoint signal was for. It is nil for a stop.
	signalledFor *notice.Notice
	// notice is the first notice with a deadline that the container was told of. It is nil after the notice has ended.
	notice *notice.Notice

	// stopCause and stopDetail are the best known cause of the container's stop.
	stopCause  journal.Cause
	stopDetail journal.Detail
	// explanation is the explanation of the stop, if the stop has one.
	explanation string
	// terminationMessage is set when the container exits.
	terminationMessage string
	// agentCalls counts the calls to the agent about this container that are in progress.
	agentCalls sync.WaitGroup
	oomKilled  bool
	paused     bool
	// exitCode is what containerd is told, once the container has exited.
	exitCode *uint32
}

// NewSupervisor returns a supervisor with no containers.
func NewSupervisor(ctx context.Context, env Env) *Supervisor {
	return &Supervisor{
		ctx:        ctx,
		env:        env,
		containers: map[string]*container{},
		pod:        podState{exited: map[string]ContainerStatus{}},
	}
}

// CreateOptions describes a container that is about to be created.
type CreateOptions struct {
	Container workload.Container
	Policy    config.CheckpointPolicy
	// HasGPUs is true if the container has been given GPUs.
	HasGPUs bool
	Spec    *specs.Spec
	Bundle  string
	// LogPath is the FIFO that carries the container's error output.
	LogPath string
}

// Add registers a container or a sandbox. If the pod has opted in, Add edits the spec.
func (s *Supervisor) Add(ctx context.Context, opts CreateOptions) {
	enforcing := s.env.Config().Mode == config.Enforce
	if enforcing && opts.Policy.Signal != 0 && opts.Policy.OnNotice {
		outliveAgent(opts.Spec)
	}
	var c *container
	if opts.Container.Role != workload.Sandbox {
		c = newContainer(ctx, opts, enforcing)
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	s.pod.Pod = opts.Container.Pod
	s.pod.policy = opts.Policy
	if c == nil {
		s.pod.sandboxID = opts.Container.ID
	} else {
		s.containers[c.ID] = c
	}
}

// newContainer only logs a failure to create the mailbox, because the signal matters more than the mailbox.
func newContainer(ctx context.Context, opts CreateOptions, enforcing bool) *container {
	c := &container{
		Container:              opts.Container,
		policy:                 opts.Policy,
		hasGPUs:                opts.HasGPUs,
		logPath:                opts.LogPath,
		terminationMessagePath: terminationMessagePathOf(opts.Spec),
	}
	if !c.policy.Covers(c.Name) {
		c.policy.Signal = 0
	}
	if !enforcing || c.policy.Signal == 0 {
		return c
	}

	giveLaunchersTime(opts.Spec, max(c.Grace, c.policy.Timeout))
	if !canMountMailbox(opts.Spec) {
		log.G(ctx).Warn("a read-only or bidirectional volume on /run keeps " + mailboxMount + " out of the container")
		return c
	}
	box, err := openMailbox(opts.Bundle)
	if err != nil {
		log.G(ctx).WithError(err).Error("cannot make the container's " + mailboxMount)
		return c
	}
	c.mailbox = box
	opts.Spec.Mounts = append(opts.Spec.Mounts, box.mount())
	return c
}

// Started begins to supervise a container. If group is nil, the container's processes
// cannot be found, and the container stops as it would under containerd's runc shim.
func (s *Supervisor) Started(id string, pid int, group *cgroup.Group) {
	s.mu.Lock()
	defer s.mu.Unlock()
	c := s.containers[id]
	if c == nil || c.exitCode != nil {
		return
	}
	c.pid = pid
	c.group = group
	// The machine must know which notices were raised before the container started.
	s.loadNotices()
	c.state = s.machine.Start(time.Now(), sequence.Options{ID: id, Policy: c.policy, PodGrace: c.Grace, HasGPUs: c.hasGPUs})
	if c.mailbox != nil {
		go s.listen(c)
	}
	s.pod.reportedRunning = false
	s.reportPodRunning()
	s.run()
}

// Paused records that a container has been frozen or thawed.
func (s *Supervisor) Paused(id string, paused bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if c := s.containers[id]; c != nil {
		c.paused = paused
	}
}

// Remove forgets a container that has exited, or that was never created.
func (s *Supervisor) Remove(id string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if c := s.containers[id]; c != nil && c.mailbox != nil {
		_ = c.mailbox.fifo.Close()
	}
	delete(s.containers, id)
}

// Wait waits until all calls to the agent have returned.
func (s *Supervisor) Wait() { s.agentCalls.Wait() }

// running returns the containers that have started and have not exited. The caller holds mu.
func (s *Supervisor) running() (containers []*container) {
	for _, state := range s.machine.Containers() {
		containers = append(containers, s.containers[state.ID()])
	}
	return containers
}

// record writes an entry about a container to the journal, unless Checkpoint is off. The caller holds mu.
func (s *Supervisor) record(c *container, entry journal.Entry) {
	if s.config.Mode == config.Off {
		return
	}
	entry.Pod = c.Pod
	entry.Container = c.Name
	s.env.Record(entry)
	if s.rehearsal != nil {
		s.rehearsal.add(entry)
	}
}

func (s *Supervisor) logError(c *container, err error) {
	if err != nil {
		log.G(s.ctx).WithError(err).WithField("id", c.ID).Error("error in the stop sequence")
	}
}
