// Package source listens for the end of the node, and keeps the board of
// notices in step with what it hears. Each source has a file of its own.
package source

import (
	"context"
	"strings"
	"time"

	"github.com/containerd/log"

	"github.com/gpuguard/gpuguard/hooks/notice"
	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/printable"
)

// overdueTimeLeft is what jobs are given when a deadline has passed and the node is still up.
const overdueTimeLeft = 30 * time.Second

// event is what a source announces. With neither deadline nor left it is a warning.
type event struct {
	// id tells a repeat from another event.
	id     string
	reason string
	detail journal.Detail
	// left stands for the deadline where the source names none. It counts from the first hearing.
	deadline time.Time
	timeLeft time.Duration
	lasting  bool
}

// earlierEvent takes nil for none, and no deadline for the earliest.
func earlierEvent(a, b *event) *event {
	if a == nil || b.deadline.Before(a.deadline) {
		return b
	}
	return a
}

// newNotice returns the notice for an event. A repeat, as after the agent's
// restart, keeps the identity of the one that stands, and so signals nobody again.
func newNotice(name string, e event, standing notice.Notice, now time.Time) notice.Notice {
	n := notice.Notice{
		Source: name, ID: sanitize(e.id), Reason: sanitize(e.reason), Detail: e.detail,
		Raised: now.UTC(), Deadline: e.deadline.UTC(), Lasting: e.lasting,
	}
	repeat := standing.Source == name && standing.ID == n.ID
	if repeat {
		n.Raised = standing.Raised
	}
	if !n.IsWarning() && n.Deadline.Before(now) && now.Before(n.ExpiresAt()) {
		e.timeLeft = overdueTimeLeft
	}
	if e.timeLeft > 0 {
		if n.Deadline = now.UTC().Add(e.timeLeft); repeat && !standing.IsWarning() && standing.Deadline.Before(n.Deadline) {
			n.Deadline = standing.Deadline
		}
	}
	return n
}

// sanitize makes a cloud's text fit a notice.
func sanitize(text string) string {
	text = printable.String(text)
	return strings.ToValidUTF8(text[:min(len(text), notice.MaxReasonLength)], "")
}

// Publisher puts what the sources hear on the board, and tells the shims.
type Publisher struct {
	Store       notice.Store
	ShimSockets string
}

// publish makes the event the named source's notice, or withdraws that for nil.
func (h Publisher) publish(ctx context.Context, name string, e *event) error {
	if e != nil {
		_, _, err := h.raise(ctx, name, e)
		return err
	}
	withdrawn, err := h.Store.Withdraw(name)
	if withdrawn {
		h.Broadcast(ctx)
		log.G(ctx).WithField("source", name).Info("the notice has been withdrawn")
	}
	return err
}

func (h Publisher) raise(ctx context.Context, name string, e *event) (n notice.Notice, told <-chan struct{}, err error) {
	standing, _ := h.Store.Get(name)
	if n = newNotice(name, *e, standing, time.Now()); n != standing {
		if err := h.Store.Put(n); err != nil {
			return n, nil, err
		}
		logger := log.G(ctx).WithFields(log.Fields{"source": name, "reason": n.Reason})
		if !n.IsWarning() {
			logger = logger.WithField("deadline", n.Deadline.Format(time.RFC3339))
		}
		defer logger.Warn("raised a notice")
	}
	return n, h.Broadcast(ctx), nil
}

// Broadcast returns at once, so that a stuck shim keeps no source from its next
// notice. The result is closed when every shim has answered.
func (h Publisher) Broadcast(ctx context.Context) <-chan struct{} {
	told := make(chan struct{})
	go func() {
		defer close(told)
		if _, err := notice.Broadcast(context.WithoutCancel(ctx), h.ShimSockets); err != nil {
			log.G(ctx).WithError(err).Error("a pod may not have heard of the notices")
		}
	}()
	return told
}
