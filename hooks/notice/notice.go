// Package notice stores notices and notifies the shims of them. A notice is an
// announcement that the node is going away, such as a spot preemption or a shutdown.
package notice

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/statefile"
)

const (
	// Lead is how long before its deadline a notice becomes imminent. Acting
	// earlier would waste time in which workloads can still run.
	Lead = 5 * time.Minute
	// MaxReasonLength is the maximum length of [Notice.Reason], in bytes.
	MaxReasonLength = 512

	// deadlineGrace is how long a notice stays active after its deadline.
	// Deadlines are approximate, but a node that is still up after this time is
	// not going away.
	deadlineGrace = 2 * time.Minute
	// lastingDeadlineGrace replaces deadlineGrace for a lasting notice. It is the
	// longest time that an EC2 lifecycle hook can keep an instance running.
	lastingDeadlineGrace = 48 * time.Hour
	// warningLifetime is how long a warning stays active.
	warningLifetime = 10 * time.Minute
	// spareFiles is how many notices can be stored after the filesystem has become full.
	spareFiles = 16
)

// The sources of the warnings about the node's own resources.
const (
	SourceDisk   = "disk"
	SourceMemory = "memory"
)

// Notice announces that the node will go away. A notice without a deadline is
// a warning: it says only that the node may go away.
type Notice struct {
	// Source names what raised the notice. A source has at most one notice at a time.
	Source   string    `json:"source"`
	Reason   string    `json:"reason"`
	Raised   time.Time `json:"raised"`
	Deadline time.Time `json:"deadline,omitzero"`
	// ID is the source's identifier for the event. It distinguishes a repeat of
	// the same event from a new event.
	ID     string         `json:"id,omitempty"`
	Detail journal.Detail `json:"detail,omitempty"`
	// Lasting means that Deadline is only the earliest time at which the node can
	// go away. The source withdraws such a notice when the event is over.
	Lasting bool `json:"lasting,omitempty"`
}

// Key identifies a notice. It stays the same when the notice's deadline changes.
type Key struct {
	source string
	raised int64
}

// Key returns the notice's key.
func (n Notice) Key() Key { return Key{source: n.Source, raised: n.Raised.UnixNano()} }

// IsWarning reports whether the notice has no deadline.
func (n Notice) IsWarning() bool { return n.Deadline.IsZero() }

// ExpiresAt returns the time at which the notice expires, unless it is withdrawn first.
func (n Notice) ExpiresAt() time.Time {
	switch {
	case n.IsWarning():
		return n.Raised.Add(warningLifetime)
	case n.Lasting:
		return n.Deadline.Add(lastingDeadlineGrace)
	default:
		return n.Deadline.Add(deadlineGrace)
	}
}

// IsShutdown reports whether the notice says that the node has begun to shut
// down and is waiting only for its workloads.
func (n Notice) IsShutdown() bool { return n.Detail == journal.DetailNodeShutdown }

// ActAt returns the time at which to act on the notice, for a caller that needs
// the given lead time before the deadline. A shutdown is due at once, so the
// result for a shutdown is the zero time.
func (n Notice) ActAt(lead time.Duration) time.Time {
	if n.IsShutdown() {
		// n.Raised would not do: it is in the future if the clock has been set back.
		return time.Time{}
	}
	return n.Deadline.Add(-lead)
}

// Imminent reports whether the node is about to go away.
func (n Notice) Imminent(now time.Time) bool {
	return !n.IsWarning() && !now.Before(n.ActAt(Lead)) && now.Before(n.ExpiresAt())
}

// Store is the directory that holds the notices, one file for each source.
// Notices are kept in files rather than in a service, so that shims can read
// them whether or not the agent is running.
type Store string

// Put stores a notice. It replaces the previous notice of the same source.
func (s Store) Put(n Notice) error {
	if len(n.Reason) > MaxReasonLength {
		return fmt.Errorf("the reason is longer than %d bytes", MaxReasonLength)
	}
	data, err := statefile.Marshal(n)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(string(s), 0o700); err != nil {
		return err
	}
	return s.spares().Replace(s.path(n.Source), data, 0o600)
}

// ReserveSpace sets space aside, so that [Store.Put] also works when the filesystem is full.
func (s Store) ReserveSpace() error { return s.spares().Fill(spareFiles) }

func (s Store) spares() statefile.Spares { return statefile.Spares(filepath.Join(string(s), "spares")) }

// Get returns a source's notice, even if it has expired. It returns false if
// the source has no notice or if the file cannot be read.
func (s Store) Get(source string) (Notice, bool) {
	n, err := statefile.Load[Notice](s.path(source))
	return n, err == nil
}

// Withdraw removes a source's notice, and reports whether the notice existed.
func (s Store) Withdraw(source string) (bool, error) {
	err := os.Remove(s.path(source))
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	return err == nil, err
}

// List returns all readable notices, including expired notices. If some files
// cannot be read, it returns their errors together with the other notices.
func (s Store) List() ([]Notice, error) {
	files, err := filepath.Glob(s.path("*"))
	var notices []Notice
	for _, file := range files {
		n, loadErr := statefile.Load[Notice](file)
		if loadErr == nil {
			notices = append(notices, n)
		} else if !errors.Is(loadErr, fs.ErrNotExist) {
			err = errors.Join(err, loadErr)
		}
	}
	return notices, err
}

// ListActive is like [Store.List], but leaves out expired notices.
func (s Store) ListActive(now time.Time) ([]Notice, error) {
	notices, err := s.List()
	expired := func(n Notice) bool { return !now.Before(n.ExpiresAt()) }
	return slices.DeleteFunc(notices, expired), err
}

func (s Store) path(source string) string {
	return filepath.Join(string(s), source+".json")
}
