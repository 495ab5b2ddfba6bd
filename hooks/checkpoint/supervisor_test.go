package checkpoint

import (
	"encoding/json"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/hooks/checkpoint/sequence"
	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/journal"
)

const (
	savesAndExits   = `trap 'exit 0' USR1`
	savesAndAnswers = `trap 'echo ok >$DONE' USR1`
	neverSaves      = `trap : USR1 TERM`
)

func TestAContainerWithoutAHandlerIsStoppedWithinContainerdsCall(t *testing.T) {
	p := newTestPod(t)
	c := p.start("main", "")
	assert.True(t, p.send(c, syscall.SIGTERM, time.Minute))
	assert.Equal(t, 143, p.waitExit(c))
	assert.Equal(t, "no process catches SIGUSR1, so none was signalled", p.waitEntry(journal.KindSignal).Message)
}

func TestTheStopSignalFollowsTheAnswer(t *testing.T) {
	p := newTestPod(t)
	c := p.start("main", savesAndAnswers+`; trap 'exit 7' TERM`)
	assert.False(t, p.send(c, syscall.SIGTERM, time.Minute))
	assert.Equal(t, 7, p.waitExit(c))
	assert.Equal(t, journal.SaveAcknowledged, p.waitEntry(journal.KindDone).Save.Outcome)
}

func TestAnInterruptionByANoticeMarksThePod(t *testing.T) {
	p := newTestPod(t)
	c := p.start("main", savesAndExits)
	assert.Equal(t, 1, p.raise(journal.DetailCloudPreemption))
	assert.Equal(t, 143, p.waitExit(c))
	require.Len(t, p.interruptions, 1)
	assert.True(t, p.interruptions[0].ByNotice)
	assert.Equal(t, journal.SaveExited, p.waitEntry(journal.KindExit).Save.Outcome)
	assert.Equal(t, []ContainerStatus{{Name: "main", Interrupted: true, ExitCode: 143}}, p.Status().Containers)

	// Kubelet restarts the container.
	p.start("main", savesAndExits)
	assert.Equal(t, []ContainerStatus{{Name: "main", Running: true}}, p.Status().Containers)
}

func TestTheWorkloadsWordDecidesItsExitCode(t *testing.T) {
	p := newTestPod(t)
	peer := p.start("peer", `trap 'echo interrupted >$DONE; exit 0' USR2`)
	require.NoError(t, p.signal(t.Context(), peer.id, syscall.SIGUSR2))
	assert.Equal(t, 143, p.waitExit(peer))
	assert.Equal(t, []Interruption{{Message: "the job said that it was interrupted"}}, p.interruptions)

	finisher := p.start("finisher", `trap 'echo finished >$DONE; exit 0' USR1`)
	p.raise("")
	assert.Zero(t, p.waitExit(finisher))
}

func TestAHoldEndsWhenTheDiskRunsOut(t *testing.T) {
	p := newTestPod(t)
	c := p.start("main", neverSaves)
	p.locked(func() { p.freeBytes = diskThreshold - 1 })
	p.send(c, syscall.SIGTERM, sequence.EvictionGrace)
	assert.False(t, p.send(c, syscall.SIGKILL, 0))
	p.waitEntry(journal.KindHold)
	require.Eventually(t, func() bool {
		p.mu.Lock()
		defer p.mu.Unlock()
		return p.holdWatch != nil
	}, testTimeout, time.Millisecond)

	p.locked(func() { p.freeBytes = diskThreshold / 2 })
	assert.Equal(t, 137, p.waitExit(c))
}

func TestAShortGraceAloneIsNotHeld(t *testing.T) {
	p := newTestPod(t)
	c := p.start("main", neverSaves)
	p.send(c, syscall.SIGTERM, sequence.EvictionGrace)
	p.send(c, syscall.SIGKILL, 0)
	assert.Equal(t, 137, p.waitExit(c))
	assert.NotContains(t, p.kinds(), journal.KindHold)
}

func TestOtherContainersAreSignalledOnlyIfThePodIsStopping(t *testing.T) {
	p := newTestPod(t)
	sidecar := p.start("sidecar", savesAndExits)
	probed := p.start("probed", "")
	p.send(probed, syscall.SIGTERM, time.Minute)
	p.waitExit(probed)
	assert.Empty(t, sidecar.exit)

	p.locked(func() { p.stopInfo.Deletion = DeletionRequested })
	runner := p.start("runner", "")
	p.send(runner, syscall.SIGTERM, time.Minute)
	assert.Equal(t, 143, p.waitExit(sidecar))
	p.waitExit(runner)
}

func TestAuditModeDelaysNoStopSignal(t *testing.T) {
	p := newTestPod(t)
	p.locked(func() { p.mode = config.Audit })
	p.start("other", savesAndExits)
	assert.True(t, p.send(p.start("main", savesAndExits), syscall.SIGTERM, time.Minute))
	assert.Contains(t, p.waitEntry(journal.KindAudit).Message, `would send SIGUSR1 to "sh"`)
}

func TestKubeletsGracefulShutdownSetsTheDeadlineAndMakesTheStop(t *testing.T) {
	p := newTestPod(t)
	p.locked(func() { p.nodeConfig.ShutdownGrace.Duration = 2 * time.Minute })
	c := p.start("main", savesAndAnswers)
	p.raise(journal.DetailNodeShutdown)
	require.NoError(t, p.AwaitSaves(t.Context()))
	assert.Equal(t, []journal.Kind{journal.KindNotice, journal.KindSignal, journal.KindDone}, p.kinds())

	data, err := os.ReadFile(filepath.Join(c.mailbox, messageName))
	require.NoError(t, err)
	var told message
	require.NoError(t, json.Unmarshal(data, &told))
	shutdown, _ := p.notices.Get("test")
	assert.True(t, told.Deadline.Equal(shutdown.Raised.Add(2*time.Minute)))
}

func TestTheRecordNamesAProcessThatCatchesTheSignalButIsPassedOver(t *testing.T) {
	p := newTestPod(t)
	p.start("main", `printf torchrun >/proc/$$/comm; `+neverSaves)
	assert.Zero(t, p.raise(""))
	assert.Contains(t, p.waitEntry(journal.KindSignal).Message, `SIGUSR1 is caught by "torchrun"`)
}

func TestAPodGoesOnAfterItsInitContainer(t *testing.T) {
	p := newTestPod(t)
	init := p.start("init", `trap 'exit 0' USR2`)
	require.NoError(t, p.signal(t.Context(), init.id, syscall.SIGUSR2))
	p.waitExit(init)
	// No container starts, as during a long pull.
	p.waitEntry(journal.KindPodRunning)
	p.Exited("sandbox", 0)
	assert.Equal(t, []journal.Kind{journal.KindExit, journal.KindPodRunning, journal.KindPodEnded}, p.kinds())
}

// The race detector checks this test.
func TestConcurrentCalls(t *testing.T) {
	p := newTestPod(t)
	p.locked(func() { p.stopInfo.Deletion = DeletionRequested })
	containers := []testContainer{p.start("a", savesAndExits), p.start("b", savesAndAnswers), p.start("c", "")}
	var calls sync.WaitGroup
	calls.Go(func() { _, _ = p.Rehearse(t.Context()) })
	calls.Go(func() { p.raise("") })
	for _, c := range containers {
		calls.Go(func() { p.send(c, syscall.SIGTERM, time.Minute) })
		calls.Go(func() { p.OOMKilled(c.id) })
		calls.Go(func() { p.Status() })
		calls.Go(func() { p.Plan(p.pod) })
		calls.Go(func() { assert.NoError(t, p.AwaitSaves(t.Context())) })
	}
	calls.Wait()
	for _, c := range containers {
		assert.Equal(t, 143, p.waitExit(c), c.id)
	}
}
