package checkpoint

import (
	"cmp"
	"fmt"
	"syscall"
	"time"

	"github.com/gpuguard/gpuguard/hooks/checkpoint/sequence"
	"github.com/gpuguard/gpuguard/hooks/notice"
	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/units"
)

// signalExitBase plus the number of a signal is the exit code of a process that the signal has killed.
const signalExitBase = 128

// exitFacts is what is known about a container's exit.
type exitFacts struct {
	at time.Time
	// code is the exit code of the process, and reported is the code that containerd is told.
	code, reported uint32
	phase          sequence.Phase
	// stop is nil if the container was not asked to stop.
	stop *sequence.StopRequest
	// podStopping is true if the container was signalled for the stop of its pod, with or without its own stop.
	podStopping  bool
	signalledAt  time.Time
	signalledFor *notice.Notice
	shuttingDown bool

	interrupted bool
	// finished and saidInterrupted are the workload's own statements.
	finished, saidInterrupted bool
}

// Interruption says why a workload has failed through no fault of its own.
type Interruption struct {
	Message string
	// ByNotice is true if a notice with a deadline has interrupted the workload. Detail is the detail of that notice.
	ByNotice bool
	Detail   journal.Detail
	// StandingSource is the source of the notice that the container is under now, or "".
	StandingSource string
}

// interruption returns nil if the exit is no failure, or if Kubernetes knows its cause. standing is the container's notice, or nil.
func (e exitFacts) interruption(standing *notice.Notice) *Interruption {
	if !e.interrupted || e.reported == 0 {
		return nil
	}
	if standing == nil && e.podStopping {
		return nil
	}
	n := cmp.Or(standing, e.signalledFor)
	switch {
	case n != nil:
		return &Interruption{Message: noticeEntry(*n).Message, ByNotice: !n.IsWarning() && n.Source != rehearsalSource, Detail: n.Detail}
	case e.saidInterrupted:
		return &Interruption{Message: journal.CauseInterrupted.Sentence()}
	default:
		return nil
	}
}

func exitEntry(e exitFacts) journal.Entry {
	entry := journal.Entry{
		Kind:             journal.KindExit,
		Message:          fmt.Sprintf("exited with code %d", e.code),
		ExitCode:         &e.code,
		ReportedExitCode: &e.reported,
	}
	afterSignal := ", " + units.Seconds(e.at.Sub(e.signalledAt)) + " after the signal"
	switch {
	case e.phase != sequence.Idle:
		entry.Message += afterSignal
	case e.stop != nil:
		entry.Message += ", " + units.Seconds(e.at.Sub(e.stop.At)) + " after the stop began"
	case e.shuttingDown:
		// systemd signals a container's processes without telling the shim.
		entry.Message += ", during the node's shutdown"
	case e.interrupted && e.signalledFor != nil:
		entry.Message += afterSignal
		entry.Cause, entry.Detail = journal.CauseNotice, e.signalledFor.Detail
		if e.signalledFor.IsWarning() {
			entry.Detail = journal.DetailWarning
		}
	case e.saidInterrupted:
		entry.Cause = journal.CauseInterrupted
	case e.code > signalExitBase:
		// A signal from elsewhere has killed the process.
		entry.Cause = journal.CauseUnknown
	default:
		entry.Cause = journal.CauseOwnExit
	}
	if e.reported != e.code {
		entry.Message += fmt.Sprintf("; reported as %d because the job was interrupted", e.reported)
	}

	if e.phase == sequence.Saving {
		entry.Save = &journal.Save{Outcome: journal.SaveFailed, Seconds: seconds(e.at.Sub(e.signalledAt))}
		if e.code == 0 || e.code == signalExitBase+uint32(syscall.SIGTERM) {
			entry.Save.Outcome = journal.SaveExited
		}
	}
	return entry
}

// seconds returns a duration in seconds, rounded to milliseconds.
func seconds(d time.Duration) float64 { return d.Round(time.Millisecond).Seconds() }
