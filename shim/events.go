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

// observedPublisher shows the supervisor the stock service's events on their way out.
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
		if e.GetID() == e.GetContainerID() {
			e.ExitStatus = p.service.exited(ctx, e.GetContainerID(), e.GetExitStatus())
		}
	case *eventsapi.TaskDelete:
		e.ExitStatus = p.service.supervisor.Exited(e.GetContainerID(), e.GetExitStatus())
		p.service.release(e.GetContainerID())
	}
	return p.Publisher.Publish(ctx, topic, event)
}

// exited returns the code to report for a container's first process.
func (s *service) exited(ctx context.Context, id string, code uint32) uint32 {
	reported := s.supervisor.Exited(id, code)
	if c := s.container(id); c != nil && reported != code {
		// The bundle may be gone already, and then so is the need.
		if err := overwriteExitStatus(c.bundle, reported); err != nil && !errors.Is(err, fs.ErrNotExist) {
			log.G(ctx).WithError(err).Warn("cannot store an interrupted job's exit code")
		}
	}
	return reported
}
