package checkpoint

import (
	"fmt"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpuguard/gpuguard/hooks/notice"
	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/units"
)

// This file words the journal's entries. They state what was seen: a workload has
// "saved" only if it said so.

// maxListed bounds the processes that one entry names.
const maxListed = 16

func stopEntry(j *containerState, p evidence) journal.Entry {
	cause, detail := p.cause()
	text := fmt.Sprintf("asked to stop with %s and %s of grace", signalName(j.stop.signal), units.Seconds(j.stop.grace))
	if j.stop.grace != j.podGrace {
		text += fmt.Sprintf(" (the pod asks for %s)", units.Seconds(j.podGrace))
	}
	return journal.Entry{
		Kind:         journal.KindStop,
		Cause:        cause,
		Detail:       detail,
		Message:      strings.Join(append([]string{text}, p.readings...), "; "),
		AskedSeconds: j.podGrace.Seconds(),
		GivenSeconds: j.stop.grace.Seconds(),
	}
}

func shutdownEntry(j *containerState) journal.Entry {
	return journal.Entry{
		Kind:         journal.KindStop,
		Message:      fmt.Sprintf("stopping ahead of the node's shutdown, with %s to do so", units.Seconds(j.stop.grace)),
		AskedSeconds: j.podGrace.Seconds(),
		GivenSeconds: j.stop.grace.Round(time.Millisecond).Seconds(),
	}
}

func noticeEntry(n notice.Notice) journal.Entry {
	if n.IsWarning() {
		return journal.Entry{Kind: journal.KindNotice, Message: fmt.Sprintf("warning from %s: %q", n.Source, n.Reason)}
	}
	return journal.Entry{
		Kind:     journal.KindNotice,
		Cause:    journal.CauseNotice,
		Detail:   n.Detail,
		Deadline: n.Deadline.UTC(),
		Message:  fmt.Sprintf("notice from %s: %q, with its deadline at %s", n.Source, n.Reason, n.Deadline.UTC().Format(time.RFC3339)),
	}
}

func signalEntry(a action, reached []process, now time.Time) journal.Entry {
	signal := signalName(a.container.policy.Signal)
	entry := journal.Entry{Kind: journal.KindSignal, AskedSeconds: a.container.timeout().Seconds()}
	if len(reached) == 0 {
		entry.Message = "no process catches " + signal + ", so none was signalled"
		return entry
	}
	entry.Message = "sent " + signal + " to " + describe(reached)
	if !a.deadline.IsZero() {
		entry.GivenSeconds = max(a.deadline.Sub(now), 0).Round(time.Millisecond).Seconds()
	}
	for _, p := range reached[:min(len(reached), maxListed)] {
		entry.Signalled = append(entry.Signalled, journal.Process{PID: p.pid, Name: p.name})
	}
	return entry
}

func auditEntry(j *containerState, chosen []process) journal.Entry {
	return journal.Entry{Kind: journal.KindAudit, Message: fmt.Sprintf("audit: would send %s to %s", signalName(j.policy.Signal), describe(chosen))}
}

func doneEntry(j *containerState, now time.Time) journal.Entry {
	return journal.Entry{Kind: journal.KindDone, Message: fmt.Sprintf("the job said that it had saved, %s after the signal", units.Seconds(now.Sub(j.signalledAt)))}
}

func saversExitedEntry(j *containerState, now time.Time) journal.Entry {
	return journal.Entry{Kind: journal.KindDone, Message: fmt.Sprintf("the signalled processes had exited %s after the signal", units.Seconds(now.Sub(j.signalledAt)))}
}

func timeoutEntry(j *containerState, now time.Time) journal.Entry {
	given := now.Sub(j.signalledAt).Round(time.Millisecond)
	return journal.Entry{
		Kind:         journal.KindTimeout,
		Message:      fmt.Sprintf("the time to save ran out after %s; the job asks for %s", units.Seconds(given), units.Seconds(j.timeout())),
		AskedSeconds: j.timeout().Seconds(),
		GivenSeconds: given.Seconds(),
	}
}

func holdEntry(a action, now time.Time) journal.Entry {
	return journal.Entry{
		Kind:         journal.KindHold,
		Message:      fmt.Sprintf("holding SIGKILL back for up to %s more", units.Seconds(a.deadline.Sub(now))),
		GivenSeconds: a.deadline.Sub(a.container.stop.at).Round(time.Millisecond).Seconds(),
	}
}

func killEntry(j *containerState, now time.Time) journal.Entry {
	if j.stop.signal == syscall.SIGKILL {
		return journal.Entry{Kind: journal.KindKill, Cause: journal.CauseUnknown, Message: "sent SIGKILL, with no grace period"}
	}
	return journal.Entry{Kind: journal.KindKill, Message: fmt.Sprintf("sent SIGKILL %s after the stop began", units.Seconds(now.Sub(j.stop.at)))}
}

func oomEntry() journal.Entry {
	return journal.Entry{Kind: journal.KindOOM, Cause: journal.CauseOOM, Message: "the kernel's OOM killer ended a process of the container"}
}

func exitEntry(j *containerState, now time.Time, code, reported uint32, shuttingDown bool) journal.Entry {
	entry := journal.Entry{Kind: journal.KindExit, Message: fmt.Sprintf("exited with code %d", code), ExitCode: &code, ReportedExitCode: &reported}
	switch {
	case j.phase != armed:
		entry.Message += ", " + units.Seconds(now.Sub(j.signalledAt)) + " after the signal"
	case j.stop != nil:
		entry.Message += ", " + units.Seconds(now.Sub(j.stop.at)) + " after the stop began"
	case shuttingDown:
		// systemd signals a container's processes without a word to the shim.
		entry.Message += ", during the node's shutdown"
	case code > 128:
		// That is how a death by a signal from elsewhere is reported.
		entry.Cause = journal.CauseUnknown
	default:
		entry.Cause = journal.CauseOwnExit
	}
	if reported != code {
		entry.Message += fmt.Sprintf("; reported as %d because the job was interrupted", reported)
	}
	return entry
}

func describe(processes []process) string {
	if len(processes) == 0 {
		return "no process"
	}
	var names []string
	for _, p := range processes[:min(len(processes), maxListed)] {
		names = append(names, fmt.Sprintf("%q (PID %d)", p.name, p.pid))
	}
	if more := len(processes) - len(names); more > 0 {
		names = append(names, fmt.Sprintf("%d more", more))
	}
	return strings.Join(names, ", ")
}

func signalName(signal syscall.Signal) string {
	if name := unix.SignalName(signal); name != "" {
		return name
	}
	return fmt.Sprintf("signal %d", int(signal))
}
