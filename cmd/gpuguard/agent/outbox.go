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
	// maxEventAge is the age after which an unsent Event is dropped. Kubernetes keeps an Event for an hour.
	maxEventAge        = 15 * time.Minute
	eventRetryInterval = time.Second
	outboxSize         = 1024
	flushPollInterval  = 20 * time.Millisecond
)

// outbox is a queue that sends Events in order, and retries while the API server is unreachable.
type outbox struct {
	createEvent func(context.Context, kubeapi.Event) error
	queue       chan kubeapi.Event
	// unsent counts the Events in queue, and the Event that is being sent.
	unsent atomic.Int32
}

func newOutbox(createEvent func(context.Context, kubeapi.Event) error) *outbox {
	return &outbox{createEvent: createEvent, queue: make(chan kubeapi.Event, outboxSize)}
}

// add queues an Event without blocking. If the queue is full, add drops the Event; the journal
// entry that the Event was made from remains.
func (o *outbox) add(ctx context.Context, event kubeapi.Event) {
	o.unsent.Add(1)
	select {
	case o.queue <- event:
	default:
		o.unsent.Add(-1)
		log.G(ctx).WithField("pod", event.Pod.String()).Warn("dropping an Event: the queue is full")
	}
}

// run sends the queued Events until ctx ends.
func (o *outbox) run(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case event := <-o.queue:
			o.send(ctx, event)
			o.unsent.Add(-1)
		}
	}
}

// send retries until the Event is created, is rejected permanently, is too old, or is queued again.
func (o *outbox) send(ctx context.Context, event kubeapi.Event) {
	logged := false
	internalErrors := 0
	_ = wait.PollUntilContextCancel(ctx, eventRetryInterval, true, func(ctx context.Context) (done bool, _ error) {
		if time.Since(event.Time) > maxEventAge {
			return true, nil
		}
		err := o.createEvent(ctx, event)
		if err == nil {
			return true, nil
		}

		if !logged {
			logged = true
			fields := log.Fields{"pod": event.Pod.String(), "reason": event.Reason}
			log.G(ctx).WithError(err).WithFields(fields).Warn("cannot send the Event")
		}
		// A broken admission webhook in one namespace must not block the Events of other namespaces.
		// So after the second internal error, the Event moves to the end of the queue.
		if apierrors.IsInternalError(err) {
			internalErrors++
			if internalErrors > 1 {
				o.add(ctx, event)
				return true, nil
			}
		}
		return isPermanentError(err), nil
	})
}

// isPermanentError reports whether a retry would fail in the same way, for example because the
// namespace is being deleted.
func isPermanentError(err error) bool {
	statusErr, ok := errors.AsType[*apierrors.StatusError](err)
	if !ok {
		return false
	}
	code := statusErr.Status().Code
	retryable := code >= http.StatusInternalServerError ||
		code == http.StatusTooManyRequests ||
		code == http.StatusUnauthorized
	return !retryable
}

// flush waits until no Event is unsent, or until ctx ends. It waits one interval before its first
// check, which gives the Events for the latest journal entries time to enter the queue.
func (o *outbox) flush(ctx context.Context) {
	_ = wait.PollUntilContextCancel(ctx, flushPollInterval, false, func(context.Context) (bool, error) {
		return o.unsent.Load() == 0, nil
	})
}
