package shim

import (
	"context"
	"errors"
	"io/fs"

	eventsapi "github.com/containerd/containerd/api/events"
	"github.com/containerd/containerd/v2/core/events"
	ctrshim "github.com/containerd/containerd/v2/pkg/shim"
	"github.com/containerd/log"
)

// observedPublisher passes the upstream service's events to the supervisor before it publishes
// them. It also sets the exit code of an interrupted workload in exit and delete events.
type observedPublisher struct {
	ctrshim.Publisher

	service *service
}

func (p observedPublisher) Publish(ctx context.Context, topic string, event events.Event) error {
	switch e := event.(type) {
	case *eventsapi.TaskOOM:
		p.service.supervisor.OOMKilled(e.GetContainerID())
	case *eventsapi.TaskPaused:
		p.service.supervisor.Paused(e.GetContainerID(), true)
	case *eventsapi.TaskResumed:
		p.service.supervisor.Paused(e.GetContainerID(), false)
	case *eventsapi.TaskExit:
		// The exit of an exec process has the exec's ID, and is not changed.
		if e.GetID() == e.GetContainerID() {
			e.ExitStatus = p.service.handleInitExit(ctx, e.GetContainerID(), e.GetExitStatus())
		}
	case *eventsapi.TaskDelete:
		e.ExitStatus = p.service.supervisor.Exited(e.GetContainerID(), e.GetExitStatus())
		p.service.release(e.GetContainerID())
	}
	return p.Publisher.Publish(ctx, topic, event)
}

// handleInitExit returns the exit code to report for a container's init process. If that is
// not the real exit code, handleInitExit also stores it in the bundle.
func (s *service) handleInitExit(ctx context.Context, id string, code uint32) uint32 {
	reported := s.supervisor.Exited(id, code)
	c := s.container(id)
	if c == nil || reported == code {
		return reported
	}
	err := overwriteExitStatus(c.bundle, reported)
	// If the bundle has been removed already, nothing will read the exit code from it.
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		log.G(ctx).WithError(err).Warn("cannot store an interrupted workload's exit code")
	}
	return reported
}
