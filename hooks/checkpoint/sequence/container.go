package sequence

import (
	"syscall"
	"time"

	"github.com/gpuguard/gpuguard/hooks/notice"
	"github.com/gpuguard/gpuguard/internal/config"
)

// Phase is the state of a container's checkpoint.
type Phase int

const (
	// Idle means that the container has not had the checkpoint signal, or has had it for a reason that has ended.
	Idle Phase = iota
	// Saving means that the container has had the signal, and that the pod's stop waits for it.
	Saving
	// SaveEnded means that the workload has written to its FIFO, or has run out of time.
	SaveEnded
	// Finishing means that the container has had the signal, but that the pod's stop does not wait for it.
	// It keeps the time that remains, because it may still upload a checkpoint or shut a daemon down.
	Finishing
)

// Options describes a container that has started.
type Options struct {
	ID string
	// Policy has no signal if the container has not opted in.
	Policy config.CheckpointPolicy
	// PodGrace is the pod's terminationGracePeriodSeconds.
	PodGrace time.Duration
	// HasGPUs is true if the container has been given GPUs.
	HasGPUs bool
}

// Container is the state of one running container. Only the [Machine] changes it.
type Container struct {
	options Options
	// besideGPUs is true if another container of the pod with GPUs has run at the same time as this container.
	besideGPUs bool
	startedAt  time.Time

	phase Phase
	// save describes the last checkpoint signal that reached a process.
	save save
	// lastWord is the last of the words "finished" and "interrupted" that the workload has written.
	lastWord Word

	// signalledForStop is true once the machine has tried to signal the container for its stop.
	signalledForStop bool
	// signalledForNotice has the notice stages for which the machine has tried to signal the container.
	signalledForNotice map[noticeStage]bool
	// reportedNotices has the notices that the container has been told of, whether or not it acts on them.
	reportedNotices map[notice.Key]bool
	// noticesAtStart has the notices that were already due when the container started.
	noticesAtStart map[notice.Key]bool

	// stop is nil until the container is asked to stop.
	stop *stop
	// stopsWith is a container whose stop has shown that the whole pod is stopping. It is set
	// only if this container is signalled before its own stop, as a native sidecar is.
	stopsWith *Container
	// repeat says whether a workload that was signalled for a notice is signalled again for its stop.
	repeat repeatRule
}

// save is a checkpoint signal and what followed it.
type save struct {
	Delivery

	signalledAt time.Time
	// notice is the notice that the signal was for. It is nil for a stop, and after the notice has ended.
	notice *notice.Notice
	// advisory is true if the signal was for a warning or a rehearsal.
	advisory bool
	// secondary is true if the pod's stop does not wait for the container, because it has no GPUs and others do.
	secondary bool
	// deadline is the deadline that the workload was last told.
	deadline     time.Time
	acknowledged bool
	// staleAt is the time from which the workload may have done work that the checkpoint lacks.
	// It is set when the phase Saving ends.
	staleAt time.Time
}

// StopRequest is a request to stop a container.
type StopRequest struct {
	Signal syscall.Signal
	At     time.Time
	// Grace is the time until containerd asks for SIGKILL.
	Grace time.Duration
	// HasHandler is false if the container's main process would ignore the stop signal.
	HasHandler bool
	// Hold is the longest time from At for which SIGKILL may be held. It is 0 if SIGKILL may not be held.
	Hold time.Duration
	// Assessed is false if Hold is provisional until [Machine.Assess] is called.
	Assessed bool
}

// stop is a stop request and its progress.
type stop struct {
	StopRequest

	// awaited has the containers whose own stop is known to follow this stop.
	awaited []*Container
	// forShutdown is true for a stop that the machine began, until containerd asks for a stop too.
	forShutdown bool
	// signalSkipped is true while the stop signal is not sent, because it would repeat the checkpoint signal.
	signalSkipped bool
	// forwardedAt is the time at which the stop signal was sent or skipped.
	forwardedAt time.Time

	killRequested bool
	killHeld      bool
	killed        bool
}

// ID returns the ID that the container was started with.
func (c *Container) ID() string { return c.options.ID }

// Phase returns the state of the container's checkpoint.
func (c *Container) Phase() Phase { return c.phase }

// Timeout returns the time that the workload has asked for to save.
func (c *Container) Timeout() time.Duration {
	if c.options.Policy.Timeout > 0 {
		return c.options.Policy.Timeout
	}
	return c.options.PodGrace
}

// SignalledAt returns the time of the last checkpoint signal that reached a process.
func (c *Container) SignalledAt() time.Time { return c.save.signalledAt }

// Announcement returns the notice and the deadline that the workload was last told. The notice is nil for a stop.
func (c *Container) Announcement() (*notice.Notice, time.Time) { return c.save.notice, c.save.deadline }

// Stop returns the request to stop the container, if there is such a request.
func (c *Container) Stop() (StopRequest, bool) {
	if c.stop == nil {
		return StopRequest{}, false
	}
	return c.stop.StopRequest, true
}

// Killed reports whether the machine has asked for the container's SIGKILL.
func (c *Container) Killed() bool { return c.stop != nil && c.stop.killed }

// WaitsForSavers reports whether the machine needs to know when the signalled processes exit.
func (c *Container) WaitsForSavers() bool {
	return c.phase == Saving || (c.stop != nil && c.stop.signalSkipped && !c.stop.killed)
}

// SavesOnStop reports whether the container is not stopping yet, and would get the checkpoint signal if it were.
func (c *Container) SavesOnStop() bool {
	return !c.Stopping() && c.phase != Saving && c.optedIn() && c.options.Policy.OnStop
}

func (c *Container) optedIn() bool { return c.options.Policy.Signal != 0 }

// Stopping reports whether the container has been asked to stop, or has been signalled because its pod is stopping.
func (c *Container) Stopping() bool { return c.stop != nil || c.stopsWith != nil }

// stoppedContainer returns the container whose stop request limits the time of c. It requires c.Stopping().
func (c *Container) stoppedContainer() *Container {
	if c.stop != nil {
		return c
	}
	return c.stopsWith
}

func (c *Container) certainlySaving() bool { return c.phase == Saving && !c.save.Uncertain }

// endSave ends the phase Saving.
func (c *Container) endSave(next Phase, staleAt time.Time) {
	c.phase = next
	c.save.staleAt = staleAt
}

// repeatsSignal reports whether the stop signal would be the checkpoint signal
// a second time. That would kill a process whose handler has removed itself.
func (c *Container) repeatsSignal(signal syscall.Signal) bool {
	return c.phase != Idle && c.save.GetsStopSignal && signal == c.options.Policy.Signal
}
