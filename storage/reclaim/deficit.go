package reclaim

import (
	"github.com/gpuguard/gpuguard/internal/eviction"
	"github.com/gpuguard/gpuguard/storage/ledger"
)

// The allowance of a pull is the free space that image GC provides ahead of the pull's writes. It grows with the bytes
// that the pull has really written, so that a manifest with false sizes cannot cause the removal of images.
const (
	// allowanceDivisor sets the allowance to a quarter of what the pull has written. A larger allowance would
	// remove images for a pull whose size is only overestimated. With a smaller one, pulls would more often write
	// faster than GC frees space.
	allowanceDivisor = 4
	// bytesPerInode converts written bytes into inodes for the allowance. That is needed because a pull begins
	// with downloads, which use almost no inodes.
	bytesPerInode = 4 << 10
)

// PullNeedingGC is a pull that fits only if unused images are removed.
type PullNeedingGC struct {
	Unwritten ledger.Need
	Written   ledger.Need
	// InitialAllowance is the free space that the pull gets before it has written anything.
	InitialAllowance ledger.Need
}

// allowance returns the free space that image GC may provide for the pull now, on one filesystem.
func (p PullNeedingGC) allowance(device eviction.FilesystemID) ledger.Item {
	written := p.Written.On(device)
	initial := p.InitialAllowance.On(device)
	inodesFromBytes := written.Bytes / bytesPerInode
	return ledger.Item{
		Bytes:  max(written.Bytes/allowanceDivisor, initial.Bytes-written.Bytes),
		Inodes: max((written.Inodes+inodesFromBytes)/allowanceDivisor, initial.Inodes-written.Inodes),
	}
}

// Claims is everything that pulls are still expected to write.
type Claims struct {
	// Reserved is the unwritten space of the pulls that fit without image GC.
	Reserved       ledger.Need
	PullsNeedingGC []PullNeedingGC
}

// Deficits returns the space that must be freed on each filesystem. In immediate, each pull that needs image GC
// counts only up to its allowance. In total, it counts with everything that it has not yet written.
func (c Claims) Deficits(budgets []ledger.Budget) (immediate, total Deficit) {
	immediate = Deficit{}
	total = Deficit{}
	for _, budget := range budgets {
		device := budget.Usage.Device
		immediate[device], total[device] = c.deficitsOn(budget)
	}
	return immediate, total
}

// deficitsOn returns the two deficits of one filesystem.
func (c Claims) deficitsOn(budget ledger.Budget) (immediate, total ledger.Item) {
	usage := budget.Usage
	reserved := c.Reserved.On(usage.Device)
	immediate = ledger.Item{
		Bytes:  budget.Thresholds.Bytes.Value + budget.Margin + reserved.Bytes - usage.Available,
		Inodes: budget.Thresholds.Inodes.Value + budget.InodeMargin() + reserved.Inodes - usage.InodesFree,
	}
	total = immediate

	// An item that several pulls share is counted only for the first of them.
	counted := map[ledger.Key]bool{}
	for key := range c.Reserved {
		counted[key] = true
	}
	for _, pull := range c.PullsNeedingGC {
		uncounted := ledger.Need{}
		for key, item := range pull.Unwritten {
			if !counted[key] {
				uncounted[key] = item
				counted[key] = true
			}
		}

		unwritten := uncounted.On(usage.Device)
		total.Bytes += unwritten.Bytes
		total.Inodes += unwritten.Inodes

		allowance := pull.allowance(usage.Device)
		immediate.Bytes += min(unwritten.Bytes, allowance.Bytes)
		immediate.Inodes += min(unwritten.Inodes, allowance.Inodes)
	}

	// A filesystem that allocates inodes on demand has no limit on them.
	if usage.Inodes == 0 {
		immediate.Inodes = 0
		total.Inodes = 0
	}
	return immediate, total
}

// Deficit is the space that must be freed on each filesystem. A value of zero or less means that
// there is enough free space.
type Deficit map[eviction.FilesystemID]ledger.Item

// Any reports whether space must be freed on any filesystem.
func (d Deficit) Any() bool {
	return !d.CoveredBy(nil)
}

// CoveredBy reports whether freeing the given items would remove the deficit on every filesystem.
func (d Deficit) CoveredBy(freed ledger.Need) bool {
	for device, missing := range d {
		gained := freed.On(device)
		if gained.Bytes < missing.Bytes || gained.Inodes < missing.Inodes {
			return false
		}
	}
	return true
}
