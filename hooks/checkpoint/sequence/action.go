package sequence

import (
	"time"

	"github.com/gpuguard/gpuguard/hooks/notice"
)

// ActionKind is an effect that the machine asks for.
type ActionKind int

const (
	// SendCheckpointSignal tells the workload why it must save, and sends the checkpoint
	// signal. If the signal reaches a process, the caller calls [Machine.Signalled].
	SendCheckpointSignal ActionKind = iota
	// UpdateDeadline tells the workload a new deadline.
	UpdateDeadline
	// ReportNotice tells a container of a notice for which it gets no signal.
	ReportNotice
	// ReportNoticeEnd takes back the notice that the container was told of.
	ReportNoticeEnd
	// ReportNoStop takes back what a container was told about a stop that did not reach it.
	ReportNoStop
	// BeginShutdownStop reports that the machine has begun to stop the container, because the node is shutting down.
	BeginShutdownStop
	// ReportTimeout reports that the workload's time to save has run out.
	ReportTimeout
	// SendStopSignal sends the stop signal to the container's main process.
	SendStopSignal
	// ReportHold reports that SIGKILL is being held.
	ReportHold
	// SendKill sends SIGKILL.
	SendKill
)

// Action is an effect on one container.
type Action struct {
	Kind      ActionKind
	Container *Container
	// Notice is the cause of the action. It is nil for a stop.
	Notice *notice.Notice
	// Deadline is the time until which the workload can count on running.
	Deadline time.Time
}
