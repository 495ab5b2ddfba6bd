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

// lateTime is what jobs are given when a deadline has passed and the node is still up.
const lateTime = 30 * time.Second

// event is what a source announces. With neither deadline nor left it is a warning.
type event struct {
	// id tells a repeat from another event.
	id     string
	reason string
	detail journal.Detail
	// left stands for the deadline where the source names none. It counts from the first hearing.
	deadline time.Time
	left     time.Duration
	lasting  bool
}

// earlierEvent takes nil for none, and no deadline for the earliest.
func earlierEvent(a, b *event) *event {
	if a == nil || b.deadline.Before(a.deadline) {
		return b
	}
	return a
}

// noticeOf returns the notice for an event. A repeat, as after the agent's
// restart, keeps the identity of the one that stands, and so signals nobody again.
func noticeOf(name string, e event, standing notice.Notice, now time.Time) notice.Notice {
	n := notice.Notice{
		Source: name, ID: clip(e.id), Reason: clip(e.reason), Detail: e.detail,
		Raised: now.UTC(), Deadline: e.deadline.UTC(), Lasting: e.lasting,
	}
	repeat := standing.Source == name && standing.ID == n.ID
	if repeat {
		n.Raised = standing.Raised
	}
	if !n.IsWarning() && n.Deadline.Before(now) && now.Before(n.ExpiresAt()) {
		e.left = lateTime
	}
	if e.left > 0 {
		if n.Deadline = now.UTC().Add(e.left); repeat && !standing.IsWarning() && standing.Deadline.Before(n.Deadline) {
			n.Deadline = standing.Deadline
		}
	}
	return n
}

// clip makes a cloud's text fit a notice.
func clip(text string) string {
	text = printable.String(text)
	return strings.ToValidUTF8(text[:min(len(text), notice.MaxReasonLength)], "")
}

// Publisher puts what the sources hear on the board, and tells the shims.
type Publisher struct {
	Store       notice.Store
	ShimSockets string
}

// announce makes the event the named source's notice, or withdraws that for nil.
func (h Publisher) announce(ctx context.Context, name string, e *event) error {
	if e != nil {
		_, _, err := h.post(ctx, name, e)
		return err
	}
	withdrawn, err := h.Store.Withdraw(name)
	if withdrawn {
		h.Broadcast(ctx)
		log.G(ctx).WithField("source", name).Info("the notice has been withdrawn")
	}
	return err
}

func (h Publisher) post(ctx context.Context, name string, e *event) (n notice.Notice, told <-chan struct{}, err error) {
	standing, _ := h.Store.Get(name)
	if n = noticeOf(name, *e, standing, time.Now()); n != standing {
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
