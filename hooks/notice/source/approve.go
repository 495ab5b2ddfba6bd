package source

import (
	"context"
	"sync"

	"github.com/containerd/log"

	"github.com/gpuguard/gpuguard/hooks/notice"
	"github.com/gpuguard/gpuguard/internal/clock"
)

// approver approves a feed's event once the node's workloads have saved their checkpoints.
// It is not safe for concurrent use.
type approver struct {
	publisher Publisher
	feed      feed

	// pendingID is the ID of the event whose approval has been started, and cancel ends that approval.
	pendingID string
	cancel    context.CancelFunc
	running   sync.WaitGroup
}

// observe takes the feed's current event, which is nil if the feed has no event.
// It starts the approval of a new approvable event, and ends the approval of any other event.
func (a *approver) observe(ctx context.Context, e *event) {
	if e == nil || !e.approvable {
		a.stop()
		return
	}
	if a.cancel != nil && a.pendingID == e.id {
		return
	}
	a.stop()
	a.pendingID = e.id
	ctx, a.cancel = context.WithCancel(ctx)
	a.running.Go(func() { a.approveAfterWorkloads(ctx, e.id) })
}

func (a *approver) stop() {
	if a.cancel != nil {
		a.cancel()
		a.cancel = nil
	}
	a.running.Wait()
}

func (a *approver) approveAfterWorkloads(ctx context.Context, id string) {
	logger := log.G(ctx).WithFields(log.Fields{"source": a.feed.name, "event": sanitize(id)})
	stored, _ := a.publisher.Store.Get(a.feed.name)
	waitCtx, cancel := context.WithDeadline(ctx, stored.Deadline)
	defer cancel()
	if err := notice.WaitForWorkloads(waitCtx, a.publisher.ShimSockets); err != nil {
		// A shim that does not answer may still have a workload that is saving.
		<-waitCtx.Done()
	}
	for attempt := 0; ctx.Err() == nil; attempt++ {
		err := a.feed.approve(ctx, id)
		if err == nil {
			logger.Info("approved the event, because no workload needs more time")
			return
		}
		if attempt == 0 {
			logger.WithError(err).Warn("cannot approve the event; retrying")
		}
		clock.Sleep(ctx, retryInterval)
	}
}
