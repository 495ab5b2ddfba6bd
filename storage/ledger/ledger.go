// Package ledger decides whether an image pull fits on the node's filesystems, and records
// the disk space that is reserved for the pulls in progress.
//
// A reservation exists only in the ledger. It is not a placeholder file, because kubelet
// would count such a file as used space.
package ledger

import (
	"context"
	"sync"
	"time"

	"github.com/gpuguard/gpuguard/internal/eviction"
)

// checkTimeout limits the time for which [Ledger.Admit] checks one pull.
const checkTimeout = 10 * time.Second

// Node measures the state of the node for an admission. [Ledger.Admit] calls its methods with
// the admission lock held, so they must not call Admit.
type Node interface {
	// Unwritten returns the part of a need that is not yet on disk.
	Unwritten(context.Context, Need) (Need, error)
	// Budgets measures the filesystems that pulls write to.
	Budgets() ([]Budget, error)
}

// Claim is the input to the admission of one pull.
type Claim struct {
	Need      Need
	Requests  Requests
	Exemption Exemption
	// Reclaimable is optional. It returns the space that removing unused images would free. It is called only if
	// the pull does not fit otherwise. Like the methods of [Node], it must not call [Ledger.Admit].
	Reclaimable func(context.Context) Need
}

// Requests is the ephemeral storage that pods have requested but not yet written.
type Requests struct {
	// Device is the filesystem that the requests count against.
	Device eviction.FilesystemID
	// Own is the number of bytes for the pod that the image is pulled for.
	Own int64
	// Others is the number of bytes for all other pods.
	Others int64
}

// Decision describes how a pull fits.
type Decision struct {
	// NeedsImageGC is set if the pull fits only after unused images are removed.
	NeedsImageGC bool
	// Headroom is the free space that each filesystem will have above its eviction threshold when this pull and
	// all other reservations are written. It is never less than the margin.
	Headroom map[eviction.FilesystemID]Item
}

// Ledger holds the reservations of the pulls in progress. The zero value is an empty ledger.
//
// The lock order is admitting first, then either mu or the locks that the caller's callbacks take.
type Ledger struct {
	// admitting guards no fields. Admit holds it from the start of the check until the reservation is recorded,
	// so that two pulls are never given the same free space. Check, ReserveUnchecked, Reserved and the
	// release functions do not take it.
	//
	// It is held across slow work, which is cancelled after checkTimeout: the callbacks Node.Unwritten,
	// Node.Budgets and Claim.Reclaimable. The gate's callbacks call containerd and statfs, and take the lock on
	// the gate's pulls and the lock of history.History. Admit must not be called with either of those locks held.
	// Reclaimable can also wait for the estimate package's limit on large documents.
	admitting sync.Mutex

	// mu guards reservations. It is never held across a callback or I/O, and no other lock is taken while it is held.
	mu           sync.Mutex
	reservations map[*reservation]struct{}
}

// reservation is the space that is reserved for one pull. It is not modified after it is recorded.
type reservation struct {
	need Need
	// needsImageGC is the value of Decision.NeedsImageGC with which the pull was admitted.
	needsImageGC bool
}

// Admit reserves space for a pull if it fits, and returns a [*Shortfall] if it does not.
// The caller must call release when the pull has ended, whether or not it succeeded.
func (l *Ledger) Admit(ctx context.Context, node Node, claim Claim) (decision Decision, release func(), err error) {
	// A pull that writes nothing does not wait for other admissions.
	if len(claim.Need) == 0 {
		return Decision{}, func() {}, nil
	}

	l.admitting.Lock()
	defer l.admitting.Unlock()
	// The timeout starts after the wait for the lock. Otherwise the last of many pulls would time out without a check.
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()

	decision, err = l.Check(ctx, node, claim)
	if err != nil {
		return Decision{}, nil, err
	}
	release = l.reserve(claim.Need, decision.NeedsImageGC)
	return decision, release, nil
}

// Check checks whether a pull fits, and returns a [*Shortfall] if it does not. It reserves nothing.
func (l *Ledger) Check(ctx context.Context, node Node, claim Claim) (Decision, error) {
	reserved := l.Reserved()
	// Read the progress of the pulls before the free space. Data that is written between the two reads
	// is then counted twice, which is safe. In the other order it would not be counted at all.
	unwritten, err := node.Unwritten(ctx, Union(reserved, claim.Need))
	if err != nil {
		return Decision{}, err
	}
	budgets, err := node.Budgets()
	if err != nil {
		return Decision{}, err
	}

	budgets = claim.Exemption.Apply(budgets)
	demand := newDemand(claim, reserved, unwritten)
	decision, shortfall := checkFit(budgets, demand)
	if shortfall != nil && !shortfall.NeverFits() && claim.Reclaimable != nil {
		demand.reclaimable = claim.Reclaimable(ctx)
		decision, shortfall = checkFit(budgets, demand)
		decision.NeedsImageGC = true
	}
	if shortfall != nil {
		return Decision{}, shortfall
	}

	// If a layer fits only after image GC, every pull that shares the layer depends on that GC too.
	decision.NeedsImageGC = decision.NeedsImageGC || l.sharesItemPendingGC(claim.Need, unwritten)
	return decision, nil
}

// sharesItemPendingGC reports whether need has an item that is not completely written, and that is
// also reserved by a pull that needs image GC.
func (l *Ledger) sharesItemPendingGC(need, unwritten Need) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	for other := range l.reservations {
		if !other.needsImageGC {
			continue
		}
		for key := range need {
			if _, shared := other.need[key]; shared && unwritten[key].Bytes > 0 {
				return true
			}
		}
	}
	return false
}

// ReserveUnchecked reserves space for a pull that goes ahead whether or not it fits.
func (l *Ledger) ReserveUnchecked(need Need) (release func()) {
	return l.reserve(need, false)
}

// reserve records a reservation, and returns the function that removes it.
func (l *Ledger) reserve(need Need, needsImageGC bool) (release func()) {
	entry := &reservation{need: need, needsImageGC: needsImageGC}

	l.mu.Lock()
	defer l.mu.Unlock()
	if l.reservations == nil {
		l.reservations = map[*reservation]struct{}{}
	}
	l.reservations[entry] = struct{}{}

	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		delete(l.reservations, entry)
	}
}

// Reserved returns the union of all reservations, including the parts that are already written.
func (l *Ledger) Reserved() Need {
	l.mu.Lock()
	defer l.mu.Unlock()
	var needs []Need
	for entry := range l.reservations {
		needs = append(needs, entry.need)
	}
	return Union(needs...)
}
