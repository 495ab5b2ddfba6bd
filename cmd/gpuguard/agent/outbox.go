package agent

import (
	"context"
	"errors"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/containerd/log"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/gpuguard/gpuguard/internal/kubeapi"
)

const (
	// maxEventAge is how long an Event is worth sending. Kubernetes keeps one for an hour.
	maxEventAge = 15 * time.Minute
	eventRetry  = time.Second
	outboxSize  = 1024
	flushPoll   = 20 * time.Millisecond
)

// outbox sends Events in order, and tries on while the API server is away.
type outbox struct {
	emit    func(context.Context, kubeapi.Event) error
	waiting chan kubeapi.Event
	unsent  atomic.Int32
}

func newOutbox(emit func(context.Context, kubeapi.Event) error) *outbox {
	return &outbox{emit: emit, waiting: make(chan kubeapi.Event, outboxSize)}
}

// add never waits. The journal still has what a full outbox drops.
func (o *outbox) add(ctx context.Context, event kubeapi.Event) {
	o.unsent.Add(1)
	select {
	case o.waiting <- event:
	default:
		o.unsent.Add(-1)
		log.G(ctx).WithField("pod", event.Pod.String()).Warn("dropping an Event: too many are waiting")
	}
}

func (o *outbox) run(ctx context.Context) error {
	for {
		select {
		case <-ctx.Done():
			return nil
		case event := <-o.waiting:
			o.send(ctx, event)
			o.unsent.Add(-1)
		}
	}
}

func (o *outbox) send(ctx context.Context, event kubeapi.Event) {
	reported, serverErrors := false, 0
	_ = wait.PollUntilContextCancel(ctx, eventRetry, true, func(ctx context.Context) (done bool, _ error) {
		if time.Since(event.Time) > maxEventAge {
			return true, nil
		}
		err := o.emit(ctx, event)
		if err != nil && !reported {
			reported = true
			log.G(ctx).WithError(err).WithFields(log.Fields{"pod": event.Pod.String(), "reason": event.Reason}).Warn("cannot send the Event")
		}
		// A broken webhook in one namespace must not keep back the Events of all.
		if apierrors.IsInternalError(err) {
			if serverErrors++; serverErrors > 1 {
				o.add(ctx, event)
				return true, nil
			}
		}
		return err == nil || isPermanentError(err), nil
	})
}

// isPermanentError reports whether another attempt would fare no better, as in a namespace that is being deleted.
func isPermanentError(err error) bool {
	status, answered := errors.AsType[*apierrors.StatusError](err)
	if !answered {
		return false
	}
	code := status.Status().Code
	return code < http.StatusInternalServerError && code != http.StatusTooManyRequests && code != http.StatusUnauthorized
}

// flush waits for the Events of all that has happened, or until ctx ends.
func (o *outbox) flush(ctx context.Context) {
	_ = wait.PollUntilContextCancel(ctx, flushPoll, false, func(context.Context) (bool, error) { return o.unsent.Load() == 0, nil })
}
