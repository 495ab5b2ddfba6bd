package journal

import (
	"context"
	"sync"
	"time"

	"github.com/containerd/log"

	"github.com/gpuguard/gpuguard/internal/paths"
)

// Queue appends entries in the background and in order, so that a slow or
// full disk never delays a signal.
type Queue struct {
	Journal Journal
	// Syslog is the socket that gets a copy of each entry, if it is set.
	Syslog string

	mu sync.Mutex
	// Each is closed once every entry added so far has got that far. The next
	// entry waits only for the first, since a busy disk can take seconds to sync.
	written, synced chan struct{}
	resumeAt        time.Time
}

// NodeQueue returns a queue to the node's journal and its system log.
func NodeQueue() *Queue { return &Queue{Journal: paths.Journal, Syslog: paths.Syslog} }

// Delay keeps the entries that are added in the next moment back until that is over.
func (q *Queue) Delay(moment time.Duration) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.resumeAt = time.Now().Add(moment)
}

// Add queues an entry. One that cannot be stored goes to the log instead.
func (q *Queue) Add(ctx context.Context, entry Entry) {
	entry = entry.normalized()
	q.mu.Lock()
	defer q.mu.Unlock()
	wasWritten, wasStored := q.written, q.synced
	written, stored := make(chan struct{}), make(chan struct{})
	q.written, q.synced = written, stored
	resume := q.resumeAt
	go func() {
		defer close(stored)
		if wasWritten != nil {
			<-wasWritten
		}
		time.Sleep(time.Until(resume))
		if q.Syslog != "" {
			if err := writeSyslog(ctx, q.Syslog, entry); err != nil {
				log.G(ctx).WithError(err).Debug("cannot write to the system log")
			}
		}
		file, err := q.Journal.write(entry)
		close(written)
		if wasStored != nil {
			<-wasStored
		}
		if err == nil {
			err = q.Journal.commit(file)
		}
		if err != nil {
			log.G(ctx).WithError(err).WithFields(log.Fields{"pod": entry.Pod.String(), "entry": entry.Message}).Error("cannot write to the journal")
		}
	}()
}

// Flush waits for the entries added so far.
func (q *Queue) Flush(ctx context.Context) error {
	q.mu.Lock()
	last := q.synced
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
