package checkpoint

import (
	"syscall"
	"time"

	"github.com/gpuguard/gpuguard/hooks/notice"
	"github.com/gpuguard/gpuguard/internal/config"
)

// phase is where a container stands with its checkpoint.
type phase int

const (
	// armed has not had the signal, or has had it for a notice that ended.
	armed phase = iota
	// saving has had the signal and still has time.
	saving
	// settled has said that it is done, or has run out of time.
	settled
	// windingUp has outlived the processes that got the signal. What remains
	// of it may be an upload, or a daemon that has to shut down.
	windingUp
)

// containerState is the machine's state for one running container.
type containerState struct {
	id string
	// policy has no signal for a container that has not opted in.
	policy config.CheckpointPolicy
	// podGrace is the pod's terminationGracePeriodSeconds.
	podGrace time.Duration

	phase       phase
	signalledAt time.Time
	// notice is the one that the workload was signalled for, if it was for one.
	notice *notice.Notice
	// triedStop and triedNotices hold the stop and the notice stages that were already acted on, so that a
	// workload with no catcher is looked at once for each.
	triedStop    bool
	triedNotices map[noticeStage]bool
	// told holds the notices that the container has heard of, whether or not it acts on them.
	told map[noticeKey]bool
	// mainSignalled is set when the stop signal's receiver has had the
	// checkpoint signal, directly or in its stead.
	mainSignalled bool
	// mayIgnoreSignal is set when all that got the signal may be ignoring it.
	mayIgnoreSignal bool
	announced       time.Time
	// finished is the workload's word that its work is complete.
	finished bool

	stop *stop
}

type noticeKey struct {
	source string
	raised int64
}

func keyOf(n notice.Notice) noticeKey { return noticeKey{n.Source, n.Raised.UnixNano()} }

// noticeStage is a notice at one stage. A workload that needs long is tried early, and
// once more when the notice is imminent, in case it had no handler yet.
type noticeStage struct {
	noticeKey

	imminent bool
}

func noticeStageOf(n notice.Notice, now time.Time) noticeStage {
	return noticeStage{keyOf(n), n.Imminent(now)}
}

// stop is a request to stop a container.
type stop struct {
	signal syscall.Signal
	at     time.Time
	// grace is the time until containerd asks for SIGKILL.
	grace time.Duration
	// hasStopHandler is false where the stop signal would be dropped, so that waiting
	// after it gains nothing.
	hasStopHandler bool
	// hold is the longest that SIGKILL may be held, and 0 where it may not.
	// It is provisional until assessed is set.
	hold     time.Duration
	assessed bool
	// awaited are the containers whose own stop is known to follow this one.
	awaited []*containerState
	// forShutdown is set on a stop that the machine began, until containerd asks for one too.
	forShutdown bool

	// withheld is set while the stop signal is not passed on, since it would be a repeat.
	withheld bool

	forwardedAt                 time.Time
	killAsked, killHeld, killed bool
}

// episode is one stop of the pod, which reaches the shim a container at a time.
type episode struct {
	lastExit time.Time
	// The pod's one hold runs from start for limit, which never grows.
	start time.Time
	limit time.Duration
	// hadSaver is set once some container has been saving during the stop.
	hadSaver bool
}

// timeout is the time that the workload asked for.
func (j *containerState) timeout() time.Duration {
	if j.policy.Timeout > 0 {
		return j.policy.Timeout
	}
	return j.podGrace
}

// interrupted reports whether an exit now would leave the workload's work unfinished.
func (j *containerState) interrupted() bool {
	return !j.finished && (j.phase != armed || j.policy.Signal != 0 && j.stop != nil && j.stop.forShutdown)
}

// waitsForSavers reports whether the exit of the signalled processes would change anything.
func (j *containerState) waitsForSavers() bool {
	return j.phase == saving || j.stop != nil && j.stop.withheld && !j.stop.killed
}

func (j *containerState) surelySaving() bool { return j.phase == saving && !j.mayIgnoreSignal }

// savesOnStop reports whether a stop that is yet to come would bring the checkpoint signal.
func (j *containerState) savesOnStop() bool {
	return j.stop == nil && j.phase == armed && j.policy.Signal != 0 && j.policy.OnStop
}

// held reports whether the workload's SIGKILL is being held back.
func (j *containerState) held() bool { return j.stop != nil && j.stop.killHeld && !j.stop.killed }

// actionKind is an effect that the machine asks for.
type actionKind int

const (
	// actSignal tells the workload and sends the checkpoint signal. The outcome
	// goes back to the machine through signalled.
	actSignal actionKind = iota
	// actAnnounce updates the deadline that the workload was told.
	actAnnounce
	// actRearm takes back what the workload was told.
	actRearm
	// actTell notes a notice that brings the container no signal.
	actTell
	// actShutdown notes that the container's stop has begun, for the node's shutdown.
	actShutdown
	// actTimeout notes that the workload's time is up.
	actTimeout
	// actForward sends the stop signal.
	actForward
	// actHold notes that SIGKILL is being held.
	actHold
	// actKill sends SIGKILL.
	actKill
)

type action struct {
	kind      actionKind
	container *containerState
	// notice is the cause of the action, and nil for a stop.
	notice *notice.Notice
	// deadline is the time until which the workload can count on running.
	deadline time.Time
}
