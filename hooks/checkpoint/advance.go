package checkpoint

import (
	"maps"
	"slices"
	"time"

	"github.com/gpuguard/gpuguard/hooks/notice"
)

const (
	// gather is how long a container's stop waits for that of one that may
	// want to save. Kubelet sends a pod's stops in parallel, in no order.
	gather = 500 * time.Millisecond
	// maxStopShare is the most of a grace period kept back for the stop signal.
	maxStopShare = 5 * time.Second
)

// advance returns what has become due. The caller carries it out and calls
// again until nothing is left, and then again at m.wake.
func (m *machine) advance(now time.Time) []action {
	m.wake = time.Time{}
	m.forgetShutdown(now)
	// Signals come first, and alone: what waits depends on who catches them.
	if actions := m.each(now, m.nextSignal); len(actions) > 0 {
		return actions
	}
	if actions := slices.Concat(m.each(now, m.nextTell), m.each(now, m.nextForShutdown)); len(actions) > 0 {
		return actions
	}
	if m.anySaving() && slices.ContainsFunc(m.containers, func(j *containerState) bool { return j.stop != nil }) {
		m.episode.hadSaver = true
	}
	m.stopWaitingForUncertainSavers(now)
	actions := slices.Concat(m.each(now, m.nextInSave), m.each(now, m.nextForward), m.each(now, m.nextKill))
	m.delaysShutdown = m.usesShutdownTime(now)
	return actions
}

func (m *machine) each(now time.Time, step func(time.Time, *containerState) *action) []action {
	var actions []action
	for _, j := range m.containers {
		if j.stop != nil && j.stop.killed {
			continue
		}
		if a := step(now, j); a != nil {
			a.container = j
			actions = append(actions, *a)
		}
	}
	return actions
}

// reached reports whether a time has come, and otherwise asks to be woken then.
func (m *machine) reached(now, t time.Time) bool {
	if now.Before(t) && (m.wake.IsZero() || t.Before(m.wake)) {
		m.wake = t
	}
	return !now.Before(t)
}

func (m *machine) nextSignal(now time.Time, j *containerState) *action {
	if j.policy.Signal == 0 {
		return nil
	}
	due := m.dueNotices(now, j)
	if j.notice != nil && j.stop == nil {
		if len(due) == 0 || due[0].IsWarning() {
			// The same event may only have been put off.
			maps.DeleteFunc(j.triedNotices, func(o noticeStage, _ bool) bool { return o.noticeKey == keyOf(*j.notice) })
			j.phase, j.notice = armed, nil
			clear(j.told)
			return &action{kind: actRearm}
		}
		j.notice = &due[0]
	}
	if j.phase != armed {
		return nil
	}
	if j.stop != nil {
		if !j.policy.OnStop || j.triedStop {
			return nil
		}
		j.triedStop = true
		return &action{kind: actSignal, deadline: m.saveDeadline(j, now, nil)}
	}
	for _, n := range due {
		if key := noticeStageOf(n, now); !j.triedNotices[key] {
			j.triedNotices[key] = true
			if n.IsWarning() {
				return &action{kind: actSignal, notice: &n}
			}
			j.told[key.noticeKey] = true
			return &action{kind: actSignal, notice: &n, deadline: m.saveDeadline(j, now, &n)}
		}
	}
	return nil
}

// saveDeadline is the end of a save that starts at the given time.
func (m *machine) saveDeadline(j *containerState, start time.Time, n *notice.Notice) time.Time {
	deadline := start.Add(j.timeout())
	if n != nil {
		deadline = earlier(deadline, n.Deadline)
	}
	if j.stop != nil {
		deadline = earlier(deadline, m.forwardDeadline(j))
	}
	return deadline
}

// stopWaitingForUncertainSavers stops waiting for a sidecar that may be ignoring the signal, once
// the pod's true savers are done. It still gets what time remains.
func (m *machine) stopWaitingForUncertainSavers(now time.Time) {
	if slices.ContainsFunc(m.containers, (*containerState).surelySaving) {
		m.lastSureSave = now
		return
	}
	for _, j := range m.containers {
		followsFinish := j.stop != nil && j.stop.hold == 0 && j.notice == nil && !j.stop.at.Before(m.lastFinish) && j.stop.at.Sub(m.lastFinish) < episodeGap
		if j.phase == saving && (followsFinish || j.signalledAt.Sub(m.lastSureSave) < episodeGap) {
			j.phase = windingUp
		}
	}
}

func (m *machine) nextInSave(now time.Time, j *containerState) *action {
	if j.phase != saving {
		return nil
	}
	deadline := m.saveDeadline(j, j.signalledAt, j.notice)
	if m.reached(now, deadline) && (j.stop == nil || j.stop.assessed) {
		j.phase = settled
		return &action{kind: actTimeout}
	}
	if !deadline.Equal(j.announced) {
		j.announced = deadline
		return &action{kind: actAnnounce, notice: j.notice, deadline: deadline}
	}
	return nil
}

// killDeadline is the latest that a stopping container gets SIGKILL, if
// containerd asks for it on time.
func (m *machine) killDeadline(j *containerState) time.Time {
	graceEnd := j.stop.at.Add(j.stop.grace)
	// Nobody is held for longer than the pod itself asked for.
	asked := max(j.podGrace, j.timeout()+evictionGrace)
	if holdEnd := m.episode.start.Add(min(m.episode.limit, asked)); j.stop.hold > 0 && holdEnd.After(graceEnd) {
		return holdEnd
	}
	return graceEnd
}

// forwardDeadline leaves the stop signal a share of the time that there is.
func (m *machine) forwardDeadline(j *containerState) time.Time {
	end := m.killDeadline(j)
	// A held stop exists for the save, so it keeps back no more than kubelet gives on an eviction.
	share := maxStopShare
	if end.After(j.stop.at.Add(j.stop.grace)) {
		share = evictionGrace
	}
	return end.Add(-min(share, end.Sub(j.stop.at)/5))
}

func (m *machine) nextForward(now time.Time, j *containerState) *action {
	if j.stop == nil || !j.stop.forwardedAt.IsZero() || j.phase == saving {
		return nil
	}
	wait, until := m.anySaving(), m.forwardDeadline(j)
	if !wait {
		// With no save under way there is no hold, so this wait must fit the grace itself.
		wait, until = m.expectsSaver(now, j), earlier(until, j.stop.at.Add(j.stop.grace-min(maxStopShare, j.stop.grace/5)))
	}
	if outOfTime := wait && j.stop.assessed && m.reached(now, until); wait && !outOfTime {
		return nil
	}
	j.stop.forwardedAt = now
	if j.stop.withheld = j.repeatsSignal(j.stop.signal); j.stop.withheld {
		return nil
	}
	return &action{kind: actForward}
}

// expectsSaver reports whether another container's save may yet begin, as part of the same stop.
func (m *machine) expectsSaver(now time.Time, j *containerState) bool {
	request := j.stop
	return slices.ContainsFunc(m.containers, func(other *containerState) bool {
		// A container that has finished its checkpoint must not wait for another container's
		// preStop hook, because that hook may be waiting for it to exit.
		awaited := j.phase == armed && slices.Contains(request.awaited, other)
		return other.savesOnStop() && !request.forShutdown && (!request.assessed || awaited || !m.reached(now, request.at.Add(gather)))
	})
}

// lastChance is when a stopping container has had all the time that it can use.
// The pod's other containers get what remains after a save, if they handle their stop signal.
func (m *machine) lastChance(j *containerState) time.Time {
	if forwarded := j.stop.forwardedAt; !forwarded.IsZero() && (j.phase == settled || j.phase == armed && !j.stop.hasStopHandler) {
		return earlier(m.killDeadline(j), forwarded.Add(evictionGrace))
	}
	return m.killDeadline(j)
}

func (m *machine) nextKill(now time.Time, j *containerState) *action {
	if j.stop == nil || !j.stop.killAsked {
		return nil
	}
	if m.episode.hadSaver && !j.stop.assessed {
		return nil
	}
	deadline := m.lastChance(j)
	if !m.episode.hadSaver || j.stop.hold == 0 || m.reached(now, deadline) {
		j.stop.killed = true
		if j.phase == saving {
			j.phase = settled
		}
		return &action{kind: actKill}
	}
	if j.stop.killHeld {
		return nil
	}
	j.stop.killHeld = true
	return &action{kind: actHold, deadline: deadline}
}

func earlier(a, b time.Time) time.Time {
	if b.Before(a) {
		return b
	}
	return a
}
