package checkpoint

import (
	"fmt"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpuguard/gpuguard/hooks/checkpoint/saver"
	"github.com/gpuguard/gpuguard/hooks/checkpoint/sequence"
	"github.com/gpuguard/gpuguard/hooks/notice"
	"github.com/gpuguard/gpuguard/internal/eviction"
	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/units"
)

// This file has the texts of the journal's entries. They state only what was observed:
// a workload has "saved" only if it said so.

// maxListed is the most processes that one entry names.
const maxListed = 16

func stopEntry(stop sequence.StopRequest, podGrace time.Duration, pressure evidence) journal.Entry {
	cause, detail := pressure.cause()
	text := fmt.Sprintf("asked to stop with %s and %s of grace", signalName(stop.Signal), units.Seconds(stop.Grace))
	if stop.Grace != podGrace {
		text += fmt.Sprintf(" (the pod asks for %s)", units.Seconds(podGrace))
	}
	return journal.Entry{
		Kind:         journal.KindStop,
		Cause:        cause,
		Detail:       detail,
		Message:      strings.Join(append([]string{text}, pressure.readings...), "; "),
		AskedSeconds: podGrace.Seconds(),
		GivenSeconds: stop.Grace.Seconds(),
	}
}

func shutdownEntry(stop sequence.StopRequest, podGrace time.Duration) journal.Entry {
	return journal.Entry{
		Kind:         journal.KindStop,
		Message:      fmt.Sprintf("stopping ahead of the node's shutdown, with %s to do so", units.Seconds(stop.Grace)),
		AskedSeconds: podGrace.Seconds(),
		GivenSeconds: seconds(stop.Grace),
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

// signalEntry describes a checkpoint signal. The deadline is zero for a warning.
func signalEntry(
	signal syscall.Signal, timeout time.Duration, deadline time.Time, choice saver.Choice, reached []saver.Process,
) journal.Entry {
	entry := journal.Entry{Kind: journal.KindSignal, AskedSeconds: timeout.Seconds()}
	switch {
	case len(choice.Savers) == 0:
		entry.Message = noSaverText(signal, choice) + ", so none was signalled"
		return entry
	case len(reached) == 0:
		entry.Message = "could not send " + signalName(signal) + " to " + describe(choice.Savers)
		return entry
	}
	entry.Message = "sent " + signalName(signal) + " to " + describe(reached)
	if !deadline.IsZero() {
		entry.GivenSeconds = seconds(max(time.Until(deadline), 0))
	}
	for _, p := range reached[:min(len(reached), maxListed)] {
		entry.Signalled = append(entry.Signalled, journal.Process{PID: p.PID, Name: p.Name})
	}
	return entry
}

// noSaverText says why a choice has no saver.
func noSaverText(signal syscall.Signal, choice saver.Choice) string {
	if len(choice.PassedOver) == 0 {
		return "no process catches " + signalName(signal)
	}
	first := choice.PassedOver[0]
	return fmt.Sprintf("%s is caught by %s, but by no process that would save (%q: %s)",
		signalName(signal), describe(choice.PassedOver), first.Name, first.Reason)
}

func auditEntry(signal syscall.Signal, choice saver.Choice) journal.Entry {
	text := fmt.Sprintf("audit: would send %s to %s", signalName(signal), describe(choice.Savers))
	return journal.Entry{Kind: journal.KindAudit, Message: text}
}

func doneEntry(c *sequence.Container, now time.Time) journal.Entry {
	took := now.Sub(c.SignalledAt())
	return journal.Entry{
		Kind:    journal.KindDone,
		Message: fmt.Sprintf("the job said that it had saved, %s after the signal", units.Seconds(took)),
		Save:    &journal.Save{Outcome: journal.SaveAcknowledged, Seconds: seconds(took)},
	}
}

func saversExitedEntry(c *sequence.Container, now time.Time) journal.Entry {
	took := now.Sub(c.SignalledAt())
	return journal.Entry{
		Kind:    journal.KindDone,
		Message: fmt.Sprintf("the signalled processes had exited %s after the signal", units.Seconds(took)),
		Save:    &journal.Save{Outcome: journal.SaveExited, Seconds: seconds(took)},
	}
}

func timeoutEntry(c *sequence.Container, now time.Time) journal.Entry {
	given := now.Sub(c.SignalledAt()).Round(time.Millisecond)
	text := fmt.Sprintf("the time to save ran out after %s; the job asks for %s", units.Seconds(given), units.Seconds(c.Timeout()))
	return journal.Entry{
		Kind:         journal.KindTimeout,
		Message:      text,
		AskedSeconds: c.Timeout().Seconds(),
		GivenSeconds: given.Seconds(),
		Save:         &journal.Save{Outcome: journal.SaveTimedOut, Seconds: given.Seconds()},
	}
}

func holdEntry(stop sequence.StopRequest, until, now time.Time) journal.Entry {
	return journal.Entry{
		Kind:         journal.KindHold,
		Message:      fmt.Sprintf("holding SIGKILL back for up to %s more", units.Seconds(until.Sub(now))),
		GivenSeconds: seconds(until.Sub(stop.At)),
	}
}

// holdEndEntry describes the early end of a hold. scarce is the resource that other pods need.
func holdEndEntry(scarce eviction.Observation) journal.Entry {
	reason := "the disk is about to fill"
	if scarce.Resource == eviction.ResourceMemory {
		reason = "the memory is about to run out"
	}
	return journal.Entry{Kind: journal.KindHold, Message: "ending the hold early: " + reason + "; " + scarce.String()}
}

func killEntry(stop sequence.StopRequest, now time.Time) journal.Entry {
	if stop.Signal == syscall.SIGKILL {
		return journal.Entry{Kind: journal.KindKill, Cause: journal.CauseUnknown, Message: "sent SIGKILL, with no grace period"}
	}
	return journal.Entry{Kind: journal.KindKill, Message: "sent SIGKILL " + units.Seconds(now.Sub(stop.At)) + " after the stop began"}
}

func oomEntry() journal.Entry {
	const text = "the kernel's OOM killer ended a process of the container"
	return journal.Entry{Kind: journal.KindOOM, Cause: journal.CauseOOM, Message: text}
}

func describe(processes []saver.Process) string {
	if len(processes) == 0 {
		return "no process"
	}
	var names []string
	for _, p := range processes[:min(len(processes), maxListed)] {
		names = append(names, fmt.Sprintf("%q (PID %d)", p.Name, p.PID))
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
