// Package ledger admits pulls against one budget for each filesystem.
//
// A reservation is an entry here and not a placeholder file, which kubelet
// would count as used. Entries live in memory: a pull ends with the gate that
// carries it, so none is left to account for after a crash.
package ledger

import (
	"context"
	"maps"
	"sync"

	"github.com/gpuguard/gpuguard/internal/disk"
)

// Key names a blob or a snapshot. Pulls that share a layer share its keys,
// and containerd writes it once.
type Key struct {
	// Snapshot is set if Digest is a chain ID, and not that of a blob.
	Snapshot bool
	Digest   string
}

// Item is one thing that a pull will write.
type Item struct {
	Device        disk.Device
	Bytes, Inodes int64
}

// Need is all that a pull will write.
type Need map[Key]Item

// Node is the state that admission is judged against.
type Node interface {
	// Unwritten returns what is left of some items, now that part has landed.
	Unwritten(context.Context, Need) (Need, error)
	// Budgets measures the filesystems that pulls write to.
	Budgets() ([]Budget, error)
}

// Ledger holds the reservations of the pulls in flight. The zero value is empty.
type Ledger struct {
	// mu is held across a whole admission, so two pulls never get the same bytes.
	mu           sync.Mutex
	reservations map[*Need]struct{}
}

// Reserve admits a pull, or returns a [*Shortfall]. The caller calls release
// when the pull has ended, however it did.
func (l *Ledger) Reserve(ctx context.Context, node Node, need Need) (release func(), err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	all := Need{}
	maps.Copy(all, need)
	for reservation := range l.reservations {
		maps.Copy(all, *reservation)
	}
	// Ask before measuring: what lands in between then counts twice, not never.
	unwritten, err := node.Unwritten(ctx, all)
	if err != nil {
		return nil, err
	}
	budgets, err := node.Budgets()
	if err != nil {
		return nil, err
	}
	own, others := Need{}, Need{}
	for key, item := range unwritten {
		if l.reserved(key) {
			others[key] = item
		} else {
			own[key] = item
		}
	}
	if shortfall := judge(budgets, own, others); shortfall != nil {
		return nil, shortfall
	}

	if l.reservations == nil {
		l.reservations = map[*Need]struct{}{}
	}
	l.reservations[&need] = struct{}{}
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		delete(l.reservations, &need)
	}, nil
}

func (l *Ledger) reserved(key Key) bool {
	for reservation := range l.reservations {
		if _, found := (*reservation)[key]; found {
			return true
		}
	}
	return false
}
