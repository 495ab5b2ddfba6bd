package checkpoint

import (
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
	// leadMargin is added to the time a job needs, when a far notice is scheduled.
	leadMargin = time.Minute
)

// advance returns what has become due. The caller carries it out and calls
// again until nothing is left, and then again at m.wake.
func (m *machine) advance(now time.Time) []action {
	m.wake = time.Time{}
	// Signals come first, and alone: what waits depends on who catches them.
	if actions := m.each(now, m.nextSignal); len(actions) > 0 {
		return actions
	}
	if m.anySaving() && slices.ContainsFunc(m.jobs, func(j *job) bool { return j.stop != nil }) {
		m.episode.hadSaver = true
	}
	return slices.Concat(m.each(now, m.nextInSave), m.each(now, m.nextForward), m.each(now, m.nextKill))
}

func (m *machine) each(now time.Time, step func(time.Time, *job) *action) []action {
	var actions []action
	for _, j := range m.jobs {
		if j.stop != nil && j.stop.killed {
			continue
		}
		if a := step(now, j); a != nil {
			a.job = j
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

func (m *machine) nextSignal(now time.Time, j *job) *action {
	if j.policy.Signal == 0 {
		return nil
	}
	due := m.dueNotices(now, j)
	if j.notice != nil && j.stop == nil {
		if len(due) == 0 || due[0].IsWarning() {
			j.phase, j.notice = armed, nil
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
		if key := (noticeKey{n.Source, n.Raised.UnixNano()}); !j.triedNotices[key] {
			j.triedNotices[key] = true
			if n.IsWarning() {
				return &action{kind: actSignal, notice: &n}
			}
			return &action{kind: actSignal, notice: &n, deadline: m.saveDeadline(j, now, &n)}
		}
	}
	return nil
}

// dueNotices lists what the job should act on: the earliest deadline first, warnings last.
func (m *machine) dueNotices(now time.Time, j *job) []notice.Notice {
	var due, warnings []notice.Notice
	lead := max(notice.Lead, j.timeout()+leadMargin)
	for _, n := range m.notices {
		switch {
		case n.IsWarning() && j.policy.OnWarning && now.Before(n.Ends()):
			warnings = append(warnings, n)
		case !n.IsWarning() && j.policy.OnNotice && !m.reached(now, n.Ends()) && m.reached(now, n.Deadline.Add(-lead)):
			due = append(due, n)
		}
	}
	slices.SortFunc(due, func(a, b notice.Notice) int { return a.Deadline.Compare(b.Deadline) })
	return append(due, warnings...)
}

// saveDeadline is the end of a save that starts at the given time.
func (m *machine) saveDeadline(j *job, start time.Time, n *notice.Notice) time.Time {
	deadline := start.Add(j.timeout())
	if n != nil {
		deadline = earlier(deadline, n.Deadline)
	}
	if j.stop != nil {
		deadline = earlier(deadline, m.forwardDeadline(j))
	}
	return deadline
}

func (m *machine) nextInSave(now time.Time, j *job) *action {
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
func (m *machine) killDeadline(j *job) time.Time {
	graceEnd := j.stop.at.Add(j.stop.grace)
	// Nobody is held for longer than the pod itself asked for.
	asked := max(j.podGrace, j.timeout()+evictionGrace)
	if holdEnd := m.episode.start.Add(min(m.episode.limit, asked)); j.stop.hold > 0 && holdEnd.After(graceEnd) {
		return holdEnd
	}
	return graceEnd
}

// forwardDeadline leaves the stop signal a share of the time that there is.
func (m *machine) forwardDeadline(j *job) time.Time {
	end := m.killDeadline(j)
	// A held stop exists for the save, so it keeps back no more than stock gives.
	share := maxStopShare
	if end.After(j.stop.at.Add(j.stop.grace)) {
		share = evictionGrace
	}
	return end.Add(-min(share, end.Sub(j.stop.at)/5))
}

func (m *machine) nextForward(now time.Time, j *job) *action {
	if j.stop == nil || !j.stop.forwardedAt.IsZero() || j.phase == saving {
		return nil
	}
	mayYetSave := slices.ContainsFunc(m.jobs, func(other *job) bool {
		return other.stop == nil && other.phase == armed && other.policy.Signal != 0 && other.policy.OnStop
	})
	wait := m.anySaving() || mayYetSave && !m.reached(now, j.stop.at.Add(gather))
	if outOfTime := wait && j.stop.assessed && m.reached(now, m.forwardDeadline(j)); wait && !outOfTime {
		return nil
	}
	j.stop.forwardedAt = now
	if j.repeatsSignal(j.stop.signal) {
		return nil
	}
	return &action{kind: actForward}
}

func (m *machine) nextKill(now time.Time, j *job) *action {
	if j.stop == nil || !j.stop.killAsked {
		return nil
	}
	if m.episode.hadSaver && !j.stop.assessed {
		return nil
	}
	deadline := m.killDeadline(j)
	// The pod's other containers get what time remains, if they can use it.
	if forwarded := j.stop.forwardedAt; !forwarded.IsZero() && (j.phase == settled || j.phase == armed && !j.stop.heeded) {
		deadline = earlier(deadline, forwarded.Add(evictionGrace))
	}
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
