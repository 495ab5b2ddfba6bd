package source

import (
	"context"
	"time"

	"github.com/containerd/log"

	"github.com/gpuguard/gpuguard/hooks/notice"
)

// Publisher writes the sources' events to the notice store and notifies the shims.
type Publisher struct {
	Store notice.Store
	// ShimSockets is the directory that holds the shims' control sockets.
	ShimSockets string
}

// publish raises a notice for the event, or withdraws the source's notice if e is nil.
func (p Publisher) publish(ctx context.Context, source string, e *event) error {
	if e != nil {
		_, _, err := p.raise(ctx, source, e)
		return err
	}
	withdrawn, err := p.Store.Withdraw(source)
	if withdrawn {
		p.Broadcast(ctx)
		log.G(ctx).WithField("source", source).Info("the notice has been withdrawn")
	}
	return err
}

// raise stores the notice for the event, unless the same notice is already
// stored, and starts a broadcast in either case. It returns the notice and the
// channel from [Publisher.Broadcast].
func (p Publisher) raise(ctx context.Context, source string, e *event) (notice.Notice, <-chan struct{}, error) {
	stored, _ := p.Store.Get(source)
	n := newNotice(source, *e, stored, time.Now())
	if n == stored {
		return n, p.Broadcast(ctx), nil
	}
	if err := p.Store.Put(n); err != nil {
		return n, nil, err
	}
	// Start the broadcast first, so that logging does not delay it.
	broadcastDone := p.Broadcast(ctx)

	logger := log.G(ctx).WithFields(log.Fields{"source": source, "reason": n.Reason})
	if !n.IsWarning() {
		logger = logger.WithField("deadline", n.Deadline.Format(time.RFC3339))
	}
	logger.Warn("raised a notice")
	return n, broadcastDone, nil
}

// Broadcast asks every shim to read the notice store again. It runs in the
// background, so that a stuck shim cannot delay a source's next notice. The
// returned channel is closed when every call has finished or timed out.
func (p Publisher) Broadcast(ctx context.Context) <-chan struct{} {
	done := make(chan struct{})
	go func() {
		defer close(done)
		if _, err := notice.Broadcast(context.WithoutCancel(ctx), p.ShimSockets); err != nil {
			log.G(ctx).WithError(err).Error("cannot notify every shim; a pod may have missed a change to the notices")
		}
	}()
	return done
}
