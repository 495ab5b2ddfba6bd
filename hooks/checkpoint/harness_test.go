package checkpoint

import (
	"bufio"
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"syscall"
	"testing"
	"time"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/hooks/notice"
	"github.com/gpuguard/gpuguard/internal/cgroup"
	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/eviction"
	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/workload"
)

// testTimeout only limits how long a failing test waits.
const testTimeout = time.Minute

// testPod is a supervisor whose containers are shell processes. It stands in for the shim and the agent.
type testPod struct {
	*Supervisor

	t       *testing.T
	pod     workload.Pod
	policy  config.CheckpointPolicy
	notices notice.Store

	// stateMu guards the fields below.
	stateMu       sync.Mutex
	mode          config.Mode
	nodeConfig    eviction.NodeConfig
	freeBytes     int64
	stopInfo      PodStopInfo
	entries       []journal.Entry
	interruptions []Interruption
	processes     map[string]*os.Process
}

// The simulated disk is under pressure below diskThreshold.
const diskThreshold = 15e9

func newTestPod(t *testing.T) *testPod {
	t.Helper()
	t.Parallel()
	p := &testPod{
		t:          t,
		pod:        workload.Pod{Namespace: "default", Name: "train", UID: "uid"},
		policy:     config.DefaultAnnotations().Checkpoint,
		notices:    notice.Store(t.TempDir()),
		mode:       config.Enforce,
		nodeConfig: eviction.DefaultNodeConfig(),
		freeBytes:  2 * diskThreshold,
		stopInfo:   PodStopInfo{Deletion: DeletionNotRequested},
		processes:  map[string]*os.Process{},
	}
	p.policy.Signal = syscall.SIGUSR1
	p.Supervisor = NewSupervisor(t.Context(), Env{
		Config: func() config.Checkpoint {
			cfg := config.Default().Checkpoint
			p.locked(func() { cfg.Mode = p.mode })
			return cfg
		},
		NodeConfig: func() (nodeConfig eviction.NodeConfig) {
			p.locked(func() { nodeConfig = p.nodeConfig })
			return nodeConfig
		},
		Observe: func(eviction.NodeConfig) []eviction.Observation {
			disk := eviction.Observation{Resource: eviction.ResourceBytes, Capacity: 100e9, Level: diskThreshold}
			p.locked(func() { disk.Available = p.freeBytes })
			return []eviction.Observation{disk}
		},
		Notices: p.notices,
		Record:  func(entry journal.Entry) { p.locked(func() { p.entries = append(p.entries, entry) }) },
		Kill:    p.signal,
		Agent:   p,
	})
	sandbox := workload.Container{ID: "sandbox", Role: workload.Sandbox, Pod: p.pod}
	p.Add(t.Context(), CreateOptions{Container: sandbox, Policy: p.policy, Spec: &specs.Spec{}})
	return p
}

func (p *testPod) locked(do func()) {
	p.stateMu.Lock()
	defer p.stateMu.Unlock()
	do()
}

func (p *testPod) PodStopping(context.Context, workload.Pod) (info PodStopInfo, _ error) {
	p.locked(func() { info = p.stopInfo })
	return info, nil
}

func (*testPod) PodDiskUsage(context.Context, workload.Pod) (PodUsage, error) {
	return PodUsage{Complete: true}, nil
}

func (p *testPod) MarkPodInterrupted(_ context.Context, _ workload.Pod, interruption Interruption) error {
	p.locked(func() { p.interruptions = append(p.interruptions, interruption) })
	return nil
}

func (p *testPod) signal(_ context.Context, id string, signal syscall.Signal) error {
	// The process may have exited.
	p.locked(func() { _ = p.processes[id].Signal(signal) })
	return nil
}

// testContainer is a running shell. exit receives the exit code that the supervisor reports.
type testContainer struct {
	id      string
	mailbox string
	exit    chan uint32
}

// start runs a shell that executes setup and then waits. $DONE is the path of the container's FIFO.
func (p *testPod) start(id, setup string) testContainer {
	p.t.Helper()
	bundle := p.t.TempDir()
	c := testContainer{id: id, mailbox: filepath.Join(bundle, "gpuguard"), exit: make(chan uint32, 1)}
	identity := workload.Container{ID: id, Name: id, Role: workload.Member, Pod: p.pod, Grace: 10 * time.Minute}
	p.Add(p.t.Context(), CreateOptions{Container: identity, Policy: p.policy, Spec: &specs.Spec{}, Bundle: bundle})

	shell := exec.CommandContext(p.t.Context(), "sh", "-c", setup+"\necho; exec >&-; while :; do sleep 0.02; done")
	shell.Env = append(os.Environ(), "DONE="+filepath.Join(c.mailbox, doneName))
	stdout, err := shell.StdoutPipe()
	require.NoError(p.t, err)
	require.NoError(p.t, shell.Start())
	_, err = bufio.NewReader(stdout).ReadString('\n')
	require.NoError(p.t, err)
	p.locked(func() { p.processes[id] = shell.Process })

	group := &cgroup.Group{Path: p.t.TempDir()}
	require.NoError(p.t, os.WriteFile(filepath.Join(group.Path, "cgroup.procs"), []byte(strconv.Itoa(shell.Process.Pid)), 0o600))
	p.Started(id, shell.Process.Pid, group)

	removed := make(chan struct{})
	p.t.Cleanup(func() { <-removed })
	go func() {
		defer close(removed)
		_ = shell.Wait()
		status := shell.ProcessState.Sys().(syscall.WaitStatus)
		code := status.ExitStatus()
		if status.Signaled() {
			code = signalExitBase + int(status.Signal())
		}
		reported := p.Exited(id, uint32(code))
		p.WriteTerminationMessage(id)
		p.Remove(id)
		c.exit <- reported
	}()
	return c
}

// send makes the call that containerd makes for kubelet's stop with the given grace period.
func (p *testPod) send(c testContainer, signal syscall.Signal, grace time.Duration) (deliveredAtOnce bool) {
	ctx, cancel := context.WithTimeout(p.t.Context(), grace+eviction.DefaultNodeConfig().RequestTimeout.Duration)
	defer cancel()
	deliveredAtOnce = p.Kill(ctx, c.id, signal)
	if deliveredAtOnce {
		_ = p.signal(ctx, c.id, signal)
	}
	return deliveredAtOnce
}

// raise stores a notice, and returns how many containers were signalled.
func (p *testPod) raise(detail journal.Detail) int {
	p.t.Helper()
	now := time.Now()
	require.NoError(p.t, p.notices.Put(notice.Notice{Source: "test", Detail: detail, Raised: now, Deadline: now.Add(4 * time.Minute)}))
	return p.ReadNotices()
}

func (p *testPod) kinds() (kinds []journal.Kind) {
	p.locked(func() {
		for _, entry := range p.entries {
			kinds = append(kinds, entry.Kind)
		}
	})
	return kinds
}

// waitEntry returns the first journal entry of a kind.
func (p *testPod) waitEntry(kind journal.Kind) (entry journal.Entry) {
	p.t.Helper()
	require.Eventually(p.t, func() bool { return slices.Contains(p.kinds(), kind) }, testTimeout, time.Millisecond, kind)
	i := slices.Index(p.kinds(), kind)
	p.locked(func() { entry = p.entries[i] })
	return entry
}

func (p *testPod) waitExit(c testContainer) int {
	p.t.Helper()
	select {
	case code := <-c.exit:
		return int(code)
	case <-time.After(testTimeout):
		require.FailNow(p.t, "the container has not exited", "%s: %v", c.id, p.kinds())
		return 0
	}
}
