// Package journal records why containers on the node stopped and why pulls were refused.
// The journal consists of JSON lines, and any number of processes can append to it.
package journal

import (
	"time"

	"github.com/gpuguard/gpuguard/internal/workload"
)

// Version is the version of the entry format. Adding a field, a kind or a cause does not change it.
const Version = 1

// Kind is the type of event that an entry records.
type Kind string

const (
	// KindNotice records that a notice or a warning reached a container.
	KindNotice Kind = "notice"
	// KindNoticeEnded records that a notice was withdrawn or has expired.
	KindNoticeEnded Kind = "notice-ended"
	// KindStop records containerd's request to stop a container, with the cause that the node's state suggests.
	KindStop Kind = "stop"
	// KindCause records the cause of a stop according to Kubernetes.
	KindCause Kind = "cause"
	// KindExplained records the explanation of a stop that was written to the container's log, with the pod's usage.
	KindExplained Kind = "explained"
	// KindSignal records that the checkpoint signal was sent, or that no process has a handler for it.
	KindSignal Kind = "signal"
	// KindDone records that the workload reported a finished checkpoint, or that the signalled processes exited.
	KindDone Kind = "done"
	// KindTimeout records that the workload ran out of time to save its checkpoint.
	KindTimeout Kind = "timeout"
	// KindHold records that the shim delayed SIGKILL.
	KindHold Kind = "hold"
	// KindKill records that SIGKILL was sent.
	KindKill Kind = "kill"
	// KindOOM records that the kernel's OOM killer killed a process.
	KindOOM Kind = "oom"
	// KindExit records that the container's main process exited.
	KindExit Kind = "exit"
	// KindPodRunning records that the pod goes on after a container's successful exit, as it does after an init container.
	KindPodRunning Kind = "pod-running"
	// KindPodEnded records that a pod has ended without another container after a [KindPodRunning] entry.
	KindPodEnded Kind = "pod-ended"
	// KindDrained records that the agent has evicted the pod because of a notice.
	KindDrained Kind = "drained"
	// KindDrainBlocked records that such an eviction was refused, and that the agent keeps trying.
	KindDrainBlocked Kind = "drain-blocked"
	// KindStartRefused records that the shim refused to start a sandbox or a container.
	KindStartRefused Kind = "start-refused"
	// KindPullRefused records that the gate refused a pull.
	KindPullRefused Kind = "pull-refused"
	// KindPullCancelled records that the gate cancelled a pull that it had admitted.
	KindPullCancelled Kind = "pull-cancelled"
	// KindEvictedForReschedule records that the gate evicted a pod whose image does not fit.
	KindEvictedForReschedule Kind = "handed-back"
	// KindAudit records what a feature in audit mode would have done.
	KindAudit Kind = "audit"
)

// Process is a process that received the checkpoint signal. PID is in the host's PID namespace.
type Process struct {
	PID  int    `json:"pid"`
	Name string `json:"name"`
}

// SaveOutcome is the way in which a save has ended.
type SaveOutcome string

const (
	// SaveAcknowledged means that the workload wrote to its FIFO.
	SaveAcknowledged SaveOutcome = "acknowledged"
	// SaveExited means that the signalled processes exited, or that the container exited with the code 0 or 143.
	SaveExited SaveOutcome = "exited"
	// SaveFailed means that the container exited with any other code.
	SaveFailed SaveOutcome = "failed"
	// SaveTimedOut means that the time to save ran out.
	SaveTimedOut SaveOutcome = "timeout"
)

// Save describes the end of a save.
type Save struct {
	Outcome SaveOutcome `json:"outcome"`
	// Seconds is the time since the checkpoint signal.
	Seconds float64 `json:"seconds"`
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
	// Message describes the event in words, including the evidence for its cause.
	Message string `json:"message"`

	// AskedSeconds is the time that the workload requested, and GivenSeconds is the time that it was allowed.
	AskedSeconds float64   `json:"askedSeconds,omitempty"`
	GivenSeconds float64   `json:"givenSeconds,omitempty"`
	Signalled    []Process `json:"signalled,omitempty"`
	// Save is set in the entry that ends a save.
	Save *Save `json:"save,omitempty"`
	// Deadline is the deadline of the notice that the entry records.
	Deadline time.Time `json:"deadline,omitzero"`
	// UsedBytes is the pod's usage of the resource that ran low: disk space or memory.
	UsedBytes int64 `json:"usedBytes,omitempty"`
	// ExitCode is the real exit code of the process. ReportedExitCode is the code that the shim reported to containerd.
	ExitCode         *uint32 `json:"exitCode,omitempty"`
	ReportedExitCode *uint32 `json:"reportedExitCode,omitempty"`
}
