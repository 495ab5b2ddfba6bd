package checkpoint

import (
	"slices"
	"syscall"
	"time"

	"github.com/gpuguard/gpuguard/hooks/notice"
	"github.com/gpuguard/gpuguard/internal/config"
)

const (
	// evictionGrace is all that kubelet gives on a hard eviction.
	evictionGrace = 2 * time.Second
	// episodeGap is the quiet after which a stop is a new one. Kubelet stops a
	// sidecar only once the containers before it have exited.
	episodeGap = 10 * time.Second
)

// machine is the stop sequence of one pod. It does no I/O and reads no clock:
// the methods in this file take in events, and advance says what is to be done.
type machine struct {
	containers []*containerState
	notices    []notice.Notice
	episode    episode
	// lastSureSave is the last time that a container was saving and was known to handle the signal.
	lastSureSave time.Time
	// lastFinish is when a workload last ran to its end. Kubelet then stops the native sidecars.
	lastFinish time.Time
	// stopsOnShutdown is set for a pod that acts on notices. systemd would signal
	// all its processes at once, so the machine stops it in order first.
	stopsOnShutdown bool
	// delaysShutdown is set while the pod is using a shutdown's time.
	delaysShutdown bool
	// wake is when advance next has something to do, and zero if never.
	wake time.Time
}

func (m *machine) start(id string, policy config.CheckpointPolicy, podGrace time.Duration) *containerState {
	j := &containerState{id: id, policy: policy, podGrace: podGrace, triedNotices: map[noticeStage]bool{}, told: map[noticeKey]bool{}}
	m.containers = append(m.containers, j)
	return j
}

// skipExistingNotices spares a workload that has only just started, and has nothing to save,
// the warnings and the early notices that stand already.
func (m *machine) skipExistingNotices(now time.Time, j *containerState) {
	for _, n := range m.dueNotices(now, j) {
		j.triedNotices[noticeStageOf(n, now)] = !n.Imminent(now)
	}
}

func (m *machine) exit(now time.Time, j *containerState, succeeded bool) {
	m.containers = slices.DeleteFunc(m.containers, func(other *containerState) bool { return other == j })
	if j.phase != armed && !j.mayIgnoreSignal {
		m.lastSureSave = now
	}
	if succeeded && j.phase == armed && j.stop == nil && j.policy.Signal != 0 {
		m.lastFinish = now
	}
	if j.stop != nil {
		m.episode.lastExit = now
	}
}

// requestStop takes in a container's first stop request.
func (m *machine) requestStop(j *containerState, request stop) {
	stopping := slices.ContainsFunc(m.containers, func(other *containerState) bool { return other.stop != nil })
	if !stopping && request.at.Sub(m.episode.lastExit) > episodeGap {
		m.episode = episode{}
	}
	j.stop = &request
	m.allowHold(j.stop)
}

// repeatStop takes in a later request, and reports whether to pass its signal on now.
func (m *machine) repeatStop(now time.Time, j *containerState, signal syscall.Signal, grace time.Duration) bool {
	request := j.stop
	due := !request.forwardedAt.IsZero()
	// Any other repeat is containerd's after its own restart.
	if request.forShutdown {
		due = due && signal != request.signal
		request.forShutdown, request.signal, request.grace = false, signal, min(request.grace, now.Add(grace).Sub(request.at))
	}
	if due = due && !j.repeatsSignal(signal); due {
		request.withheld = false
	}
	return due
}

// requestKill takes in containerd's SIGKILL. One that no stop came before has no grace to extend.
func (m *machine) requestKill(now time.Time, j *containerState) {
	if j.stop == nil {
		m.requestStop(j, stop{signal: syscall.SIGKILL, at: now, assessed: true, forwardedAt: now})
		j.triedStop = true
	}
	// Until now the grace was worked out from a deadline, and may have been wrong.
	j.stop.killAsked, j.stop.forShutdown, j.stop.grace = true, false, min(j.stop.grace, now.Sub(j.stop.at))
}

// assess settles whether a stop may be held, and for how long.
func (m *machine) assess(j *containerState, hold time.Duration, awaited ...*containerState) {
	j.stop.hold, j.stop.assessed, j.stop.awaited = hold, true, awaited
	m.allowHold(j.stop)
}

// allowHold starts the pod's one hold with the first stop that may have one.
func (m *machine) allowHold(request *stop) {
	if request.hold == 0 {
		return
	}
	if m.episode.start.IsZero() {
		m.episode.start, m.episode.limit = request.at, request.hold
	}
	m.limitHold(request.hold)
}

// limitHold shortens the pod's hold to the given length, counted from its start.
func (m *machine) limitHold(limit time.Duration) { m.episode.limit = min(m.episode.limit, limit) }

// signalled takes in the outcome of an actSignal that reached some process.
func (m *machine) signalled(now time.Time, a action, reachedMain, mayIgnoreSignal bool) {
	if a.notice != nil && a.notice.IsWarning() {
		return
	}
	j := a.container
	j.phase, j.signalledAt, j.notice = saving, now, a.notice
	j.mainSignalled, j.mayIgnoreSignal, j.announced = reachedMain, mayIgnoreSignal, a.deadline
}

// done takes in a write to the workload's FIFO, and reports whether it ended a save.
func (m *machine) done(j *containerState, finished bool) bool {
	j.finished = j.finished || finished
	if j.phase != saving {
		return false
	}
	j.phase = settled
	return true
}

// saversExited records that all signalled processes have exited. Forwarding the
// stop signal can then no longer deliver a signal twice.
func (m *machine) saversExited(j *containerState) {
	j.mainSignalled = false
	if j.phase == saving {
		j.phase = windingUp
	}
	if j.stop != nil && j.stop.withheld {
		j.stop.withheld, j.stop.forwardedAt = false, time.Time{}
	}
}

func (m *machine) anySaving() bool {
	return slices.ContainsFunc(m.containers, func(j *containerState) bool { return j.phase == saving })
}

// holding reports whether any container lives on past its grace period.
func (m *machine) holding() bool { return slices.ContainsFunc(m.containers, (*containerState).held) }

// repeatsSignal reports whether the stop signal would be the checkpoint signal
// a second time, which is fatal to a handler that removes itself.
func (j *containerState) repeatsSignal(signal syscall.Signal) bool {
	return j.phase != armed && j.mainSignalled && signal == j.policy.Signal
}
