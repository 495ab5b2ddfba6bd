// Package ledger admits pulls against one budget for each filesystem.
//
// A reservation is an entry here and not a placeholder file, which kubelet
// would count as used.
package ledger

import (
	"context"
	"sync"
	"time"

	"github.com/gpuguard/gpuguard/internal/eviction"
)

const checkTimeout = 10 * time.Second

// Key names a blob or a snapshot. Pulls that share a layer share its keys,
// and containerd writes it once.
type Key struct {
	// Snapshot is set if Digest is a chain ID, and not that of a blob.
	Snapshot bool
	Digest   string
	// Anywhere is set for a snapshot whose containerd namespace is not known.
	Anywhere bool
}

// Item is one thing that a pull will write.
type Item struct {
	Device        eviction.FilesystemID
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

// Claim is a pull's whole case for admission.
type Claim struct {
	Need     Need
	Requests Requests
	// Reclaimable, if it is set, returns what removing unused images would
	// free. It is called only for a pull that does not fit otherwise.
	Reclaimable func(context.Context) Need
}

// Requests is the ephemeral storage that pods were promised and have yet to write.
type Requests struct {
	Device      eviction.FilesystemID
	Own, Others int64
}

// Decision is the terms on which a pull fits.
type Decision struct {
	// NeedsImageGC is set if images have to be removed for it.
	NeedsImageGC bool
	// Headroom is what each filesystem will have over its floor when all reservations are written.
	Headroom map[eviction.FilesystemID]Item
}

// Ledger holds the reservations of the pulls in flight. The zero value is empty.
type Ledger struct {
	// admitting is held across a whole admission, so two pulls never get the same bytes.
	admitting sync.Mutex

	mu sync.Mutex
	// reservations says of each whether it is on credit.
	reservations map[*Need]bool
}

// Admit admits a pull, or returns a [*Shortfall]. The caller calls release
// when the pull has ended, however it did.
func (l *Ledger) Admit(ctx context.Context, node Node, claim Claim) (grant Decision, release func(), err error) {
	// A pull that adds nothing does not queue behind the others.
	if len(claim.Need) == 0 {
		return Decision{}, func() {}, nil
	}
	l.admitting.Lock()
	defer l.admitting.Unlock()
	// The wait for the lock does not count, or the last of many pulls would go unjudged.
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	if grant, err = l.Check(ctx, node, claim); err != nil {
		return Decision{}, nil, err
	}
	return grant, l.reserve(claim.Need, grant.NeedsImageGC), nil
}

// Check judges a pull, and reserves nothing.
func (l *Ledger) Check(ctx context.Context, node Node, claim Claim) (Decision, error) {
	reserved := l.Reserved()
	// Ask before measuring: what lands in between then counts twice, not never.
	unwritten, err := node.Unwritten(ctx, Union(reserved, claim.Need))
	if err != nil {
		return Decision{}, err
	}
	budgets, err := node.Budgets()
	if err != nil {
		return Decision{}, err
	}
	demand := demand{own: Need{}, others: Need{}, lacking: Need{}, requests: claim.Requests}
	for key, item := range unwritten {
		// Of a shared item, only what this pull claims beyond the others is its own.
		own := Item{
			Device: item.Device,
			Bytes:  min(max(claim.Need[key].Bytes-reserved[key].Bytes, 0), item.Bytes),
			Inodes: min(max(claim.Need[key].Inodes-reserved[key].Inodes, 0), item.Inodes),
		}
		if _, claimed := claim.Need[key]; claimed {
			demand.lacking[key] = item
		}
		demand.own[key], demand.others[key] = own, Item{Device: item.Device, Bytes: item.Bytes - own.Bytes, Inodes: item.Inodes - own.Inodes}
	}
	grant, shortfall := checkFit(budgets, demand)
	if shortfall != nil && !shortfall.NeverFits() && claim.Reclaimable != nil {
		demand.reclaimable = claim.Reclaimable(ctx)
		grant, shortfall = checkFit(budgets, demand)
		grant.NeedsImageGC = true
	}
	if shortfall != nil {
		return Decision{}, shortfall
	}
	// A layer that images are yet to be removed for is no surer for a second pull.
	grant.NeedsImageGC = grant.NeedsImageGC || l.sharesItemPendingGC(claim.Need, unwritten)
	return grant, nil
}

func (l *Ledger) sharesItemPendingGC(need, unwritten Need) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	for reservation, onCredit := range l.reservations {
		for key := range need {
			if _, shared := (*reservation)[key]; onCredit && shared && unwritten[key].Bytes > 0 {
				return true
			}
		}
	}
	return false
}

// ReserveUnchecked records a pull that goes ahead whether it fits or not.
func (l *Ledger) ReserveUnchecked(need Need) (release func()) { return l.reserve(need, false) }

func (l *Ledger) reserve(need Need, onCredit bool) (release func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.reservations == nil {
		l.reservations = map[*Need]bool{}
	}
	l.reservations[&need] = onCredit
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		delete(l.reservations, &need)
	}
}

// Reserved returns all that the pulls in flight were admitted for.
func (l *Ledger) Reserved() Need {
	l.mu.Lock()
	defer l.mu.Unlock()
	var needs []Need
	for reservation := range l.reservations {
		needs = append(needs, *reservation)
	}
	return Union(needs...)
}

// Union counts a shared item once, at the largest size that is claimed for it.
func Union(needs ...Need) Need {
	all := Need{}
	for _, need := range needs {
		for key, item := range need {
			all[key] = Item{Device: item.Device, Bytes: max(item.Bytes, all[key].Bytes), Inodes: max(item.Inodes, all[key].Inodes)}
		}
	}
	return all
}

// On returns the sum of the items on one filesystem.
func (n Need) On(device eviction.FilesystemID) Item {
	total := Item{Device: device}
	for _, item := range n {
		if item.Device == device {
			total.Bytes += item.Bytes
			total.Inodes += item.Inodes
		}
	}
	return total
}
