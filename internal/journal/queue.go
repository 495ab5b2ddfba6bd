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
	// Syslog is the path of a syslog socket that receives a copy of each entry. It can be empty.
	Syslog string

	// mu guards written, synced and resumeAt. No other lock is taken and no I/O is done while it is held.
	// The goroutines that write the entries do not take it.
	mu sync.Mutex
	// written is closed when all entries added so far have been written, and synced is closed when they
	// have been synced to disk. A failed entry counts as finished. Both are nil before the first entry.
	// Writing the next entry waits only for written, because an fsync on a busy disk can take seconds.
	written chan struct{}
	synced  chan struct{}
	// resumeAt is the earliest time at which a newly added entry is written.
	resumeAt time.Time
}

// NodeQueue returns a queue that writes to the node's journal and system log.
func NodeQueue() *Queue { return &Queue{Journal: paths.Journal, Syslog: paths.Syslog} }

// Delay postpones the writing of entries that are added during the given duration, until that duration has passed.
func (q *Queue) Delay(duration time.Duration) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.resumeAt = time.Now().Add(duration)
}

// Add queues an entry and returns immediately. If the entry cannot be stored, it is logged instead.
func (q *Queue) Add(ctx context.Context, entry Entry) {
	entry = entry.normalized()
	written := make(chan struct{})
	synced := make(chan struct{})

	q.mu.Lock()
	defer q.mu.Unlock()
	previousWritten := q.written
	previousSynced := q.synced
	resumeAt := q.resumeAt
	q.written = written
	q.synced = synced

	go func() {
		defer close(synced)

		if previousWritten != nil {
			<-previousWritten
		}
		time.Sleep(time.Until(resumeAt))
		q.copyToSyslog(ctx, entry)
		file, err := q.Journal.write(entry)
		close(written)

		if previousSynced != nil {
			<-previousSynced
		}
		if err == nil {
			err = q.Journal.commit(file)
		}
		if err != nil {
			fields := log.Fields{"pod": entry.Pod.String(), "entry": entry.Message}
			log.G(ctx).WithError(err).WithFields(fields).Error("cannot write to the journal")
		}
	}()
}

func (q *Queue) copyToSyslog(ctx context.Context, entry Entry) {
	if q.Syslog == "" {
		return
	}
	if err := writeSyslog(ctx, q.Syslog, entry); err != nil {
		log.G(ctx).WithError(err).Debug("cannot write to the system log")
	}
}

// Flush waits until all entries added so far have been synced to disk or have failed, or until ctx is done.
func (q *Queue) Flush(ctx context.Context) error {
	q.mu.Lock()
	synced := q.synced
	q.mu.Unlock()
	if synced == nil {
		return nil
	}
	select {
	case <-synced:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
