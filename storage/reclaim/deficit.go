package reclaim

import (
	"maps"

	"github.com/gpuguard/gpuguard/internal/eviction"
	"github.com/gpuguard/gpuguard/storage/ledger"
)

const (
	// leadShare: room is made ahead of a pull for a quarter of what it has written. More would remove
	// images for a pull that is only overstated, and with less it would outrun the removal more often.
	allowanceDivisor = 4
	// Downloads come first and take no inodes, so each block that lands earns one too.
	bytesPerInode = 4 << 10
)

// PullNeedingGC is a pull that fits only if images are removed.
type PullNeedingGC struct {
	Unwritten, Written ledger.Need
	// InitialAllowance is room that it gets before it has written anything.
	InitialAllowance ledger.Need
}

// Claims is all that is yet to be written.
type Claims struct {
	// Reserved is that of the pulls which fit as the disk is.
	Reserved       ledger.Need
	PullsNeedingGC []PullNeedingGC
	Requests       ledger.Requests
}

// Deficits returns what has to be freed now, and in all. A pull earns its room
// by the bytes that really arrive, and not by what its manifest says.
func (c Claims) Deficits(budgets []ledger.Budget) (due, whole Deficit) {
	due, whole = Deficit{}, Deficit{}
	for _, budget := range budgets {
		usage := budget.Usage
		paid := c.Reserved.On(usage.Device)
		now := ledger.Item{
			Bytes:  budget.Thresholds.Bytes.Value + budget.Margin + paid.Bytes - usage.Available,
			Inodes: budget.Thresholds.Inodes.Value + budget.InodeMargin() + paid.Inodes - usage.InodesFree,
		}
		if c.Requests.Device == usage.Device {
			now.Bytes += c.Requests.Own + c.Requests.Others
		}
		all, counted := now, ledger.Union(c.Reserved)
		for _, credit := range c.PullsNeedingGC {
			own := maps.Clone(credit.Unwritten)
			maps.DeleteFunc(own, func(key ledger.Key, _ ledger.Item) bool { _, shared := counted[key]; return shared })
			maps.Copy(counted, own)
			owed, earned := own.On(usage.Device), credit.earned(usage.Device)
			all.Bytes, all.Inodes = all.Bytes+owed.Bytes, all.Inodes+owed.Inodes
			now.Bytes, now.Inodes = now.Bytes+min(owed.Bytes, earned.Bytes), now.Inodes+min(owed.Inodes, earned.Inodes)
		}
		if usage.Inodes == 0 {
			now.Inodes, all.Inodes = 0, 0
		}
		due[usage.Device], whole[usage.Device] = now, all
	}
	return due, whole
}

func (c PullNeedingGC) earned(device eviction.FilesystemID) ledger.Item {
	written, headStart := c.Written.On(device), c.InitialAllowance.On(device)
	return ledger.Item{
		Bytes:  max(written.Bytes/allowanceDivisor, headStart.Bytes-written.Bytes),
		Inodes: max((written.Inodes+written.Bytes/bytesPerInode)/allowanceDivisor, headStart.Inodes-written.Inodes),
	}
}

// Deficit is how much each filesystem is short of.
type Deficit map[eviction.FilesystemID]ledger.Item

// Any reports whether something is short.
func (d Deficit) Any() bool { return !d.CoveredBy(nil) }

// CoveredBy reports whether freeing some items would end the deficit.
func (d Deficit) CoveredBy(freed ledger.Need) bool {
	for device, short := range d {
		if gain := freed.On(device); gain.Bytes < short.Bytes || gain.Inodes < short.Inodes {
			return false
		}
	}
	return true
}
