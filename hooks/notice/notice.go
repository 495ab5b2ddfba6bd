// Package notice keeps the announcements that the node is going away.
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
	// Lead is how near its deadline a notice becomes imminent. Acting on a
	// farther one would waste time that jobs can still work in.
	Lead = 5 * time.Minute
	// MaxReasonLength is the most bytes that a reason may have.
	MaxReasonLength = 512

	// deadlineGrace is how long past its deadline a notice stands: deadlines are
	// approximate, but a node that is still up by then has been spared.
	deadlineGrace = 2 * time.Minute
	// lastingDeadlineGrace is the longest that an EC2 lifecycle hook can keep an instance.
	lastingDeadlineGrace = 48 * time.Hour
	// warningLifetime is how long a warning stands.
	warningLifetime = 10 * time.Minute
)

// Notice announces that the node will go away. Without a deadline it is a
// warning: advice that it may.
type Notice struct {
	// Source has at most one notice at a time.
	Source   string    `json:"source"`
	Reason   string    `json:"reason"`
	Raised   time.Time `json:"raised"`
	Deadline time.Time `json:"deadline,omitzero"`
	// ID is the source's name for the event, by which a repeat is known.
	ID     string         `json:"id,omitempty"`
	Detail journal.Detail `json:"detail,omitempty"`
	// Lasting is set where the deadline is only the earliest time, and the
	// source will withdraw the notice.
	Lasting bool `json:"lasting,omitempty"`
}

// IsWarning reports whether the notice has no deadline.
func (n Notice) IsWarning() bool { return n.Deadline.IsZero() }

// ExpiresAt returns the time at which the notice lapses unless it is withdrawn first.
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

// IsShutdown reports whether the node has begun to shut down, and waits only for its jobs.
func (n Notice) IsShutdown() bool { return n.Detail == journal.DetailNodeShutdown }

// ActAt returns when those who need the given lead should act.
func (n Notice) ActAt(lead time.Duration) time.Time {
	if n.IsShutdown() {
		// Not the time of raising, which a step of the clock could put ahead.
		return time.Time{}
	}
	return n.Deadline.Add(-lead)
}

// Imminent reports whether the node is about to go away.
func (n Notice) Imminent(now time.Time) bool {
	return !n.IsWarning() && !now.Before(n.ActAt(Lead)) && now.Before(n.ExpiresAt())
}

// Store is the directory of notices. Files rather than a service hold them, so
// that they reach the shims whether or not the agent is running.
type Store string

// Put puts up a notice in place of its source's last one.
func (b Store) Put(n Notice) error {
	if len(n.Reason) > MaxReasonLength {
		return fmt.Errorf("the reason is longer than %d bytes", MaxReasonLength)
	}
	return statefile.Save(b.path(n.Source), n)
}

// Get returns a source's notice, if it has one that can be read.
func (b Store) Get(source string) (Notice, bool) {
	n, err := statefile.Load[Notice](b.path(source))
	return n, err == nil
}

// Withdraw takes down a source's notice, and reports whether there was one.
func (b Store) Withdraw(source string) (bool, error) {
	err := os.Remove(b.path(source))
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	return err == nil, err
}

// List returns the notices that can be read, lapsed ones too, beside the
// faults of those that cannot.
func (b Store) List() ([]Notice, error) {
	names, err := filepath.Glob(b.path("*"))
	var notices []Notice
	for _, name := range names {
		n, loadErr := statefile.Load[Notice](name)
		if loadErr == nil {
			notices = append(notices, n)
		} else if !errors.Is(loadErr, fs.ErrNotExist) {
			err = errors.Join(err, loadErr)
		}
	}
	return notices, err
}

// ListActive is [Store.List] without those that have lapsed.
func (b Store) ListActive(now time.Time) ([]Notice, error) {
	notices, err := b.List()
	return slices.DeleteFunc(notices, func(n Notice) bool { return !now.Before(n.ExpiresAt()) }), err
}

func (b Store) path(source string) string { return filepath.Join(string(b), source+".json") }
