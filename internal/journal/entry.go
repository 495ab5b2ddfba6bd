// Package journal is the node's record of why containers stopped and why
// pulls were refused: JSON lines that any number of processes append.
package journal

import (
	"time"

	"github.com/gpuguard/gpuguard/internal/workload"
)

// Version is the format of an entry. Adding a field, a kind or a cause keeps it.
const Version = 1

// Kind is what happened.
type Kind string

const (
	// KindNotice is a notice or a warning reaching a container.
	KindNotice Kind = "notice"
	// KindNoticeEnded is a notice being withdrawn or lapsing.
	KindNoticeEnded Kind = "notice-ended"
	// KindStop is containerd's request to stop, with the node's own evidence.
	KindStop Kind = "stop"
	// KindCause is the cause as Kubernetes states it.
	KindCause Kind = "cause"
	// KindExplained is what the container's log was told of its stop, with what the pod used.
	KindExplained Kind = "explained"
	// KindSignal is the delivery of the checkpoint signal, or its lack of a catcher.
	KindSignal Kind = "signal"
	// KindDone is the job's word that it has saved, or the exit of the signalled processes.
	KindDone Kind = "done"
	// KindTimeout is the end of a job's time to save.
	KindTimeout Kind = "timeout"
	// KindHold is SIGKILL being held back.
	KindHold Kind = "hold"
	// KindKill is the delivery of SIGKILL.
	KindKill Kind = "kill"
	// KindOOM is a kill by the kernel for lack of memory.
	KindOOM Kind = "oom"
	// KindExit is the end of the container's main process.
	KindExit Kind = "exit"
	// KindStartRefused is the shim turning down a sandbox or a container.
	KindStartRefused Kind = "start-refused"
	// KindPullRefused is the gate turning a pull down.
	KindPullRefused Kind = "pull-refused"
	// KindPullCancelled is the gate ending a pull that it had let through.
	KindPullCancelled Kind = "pull-cancelled"
	// KindEvictedForReschedule is the gate evicting a pod whose image does not fit.
	KindEvictedForReschedule Kind = "handed-back"
	// KindAudit is what a job in audit mode would have done.
	KindAudit Kind = "audit"
)

// Process is a process that got the checkpoint signal, by its host PID.
type Process struct {
	PID  int    `json:"pid"`
	Name string `json:"name"`
}

// Entry is one line of the journal.
type Entry struct {
	Version   int          `json:"version"`
	Time      time.Time    `json:"time"`
	Kind      Kind         `json:"kind"`
	Pod       workload.Pod `json:"pod"`
	Container string       `json:"container,omitempty"`
	Cause     Cause        `json:"cause,omitempty"`
	Detail    Detail       `json:"detail,omitempty"`
	// Message says in words what the entry records, evidence included.
	Message string `json:"message"`

	// AskedSeconds is the time the workload asked for, GivenSeconds what it got.
	AskedSeconds float64   `json:"askedSeconds,omitempty"`
	GivenSeconds float64   `json:"givenSeconds,omitempty"`
	Signalled    []Process `json:"signalled,omitempty"`
	// Deadline is a notice's.
	Deadline time.Time `json:"deadline,omitzero"`
	// UsedBytes is the pod's share of the disk or the memory that ran low.
	UsedBytes int64 `json:"usedBytes,omitempty"`
	// ExitCode is the process's own; containerd was told ReportedExitCode.
	ExitCode         *uint32 `json:"exitCode,omitempty"`
	ReportedExitCode *uint32 `json:"reportedExitCode,omitempty"`
}
