package journal

import (
	"context"
	"sync"
	"time"

	"github.com/containerd/log"
)

// Queue appends entries in the background and in order, so that a slow or
// full disk never delays a signal.
type Queue struct {
	Journal Journal

	mu sync.Mutex
	// last is closed once every entry added so far has been dealt with.
	last chan struct{}
}

// Add queues an entry. One that cannot be stored goes to the log instead.
func (q *Queue) Add(ctx context.Context, entry Entry) {
	if entry.Time.IsZero() {
		entry.Time = time.Now()
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	previous, done := q.last, make(chan struct{})
	q.last = done
	go func() {
		defer close(done)
		if previous != nil {
			<-previous
		}
		if err := q.Journal.Append(entry); err != nil {
			log.G(ctx).WithError(err).WithFields(log.Fields{"pod": entry.Pod.String(), "entry": entry.Message}).Error("cannot write to the journal")
		}
	}()
}

// Flush waits for the entries added so far.
func (q *Queue) Flush(ctx context.Context) error {
	q.mu.Lock()
	last := q.last
	q.mu.Unlock()
	if last == nil {
		return nil
	}
	select {
	case <-last:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
