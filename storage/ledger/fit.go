package ledger

import "github.com/gpuguard/gpuguard/internal/eviction"

// Budget is the current usage of one filesystem, and the limits that pulls must respect on it.
type Budget struct {
	Usage      eviction.FilesystemUsage
	Thresholds eviction.FilesystemThresholds
	// Margin is the number of bytes that are kept free above the eviction threshold, in case an estimate is too low.
	Margin int64
}

// InodeMargin returns the margin for inodes. It is the same fraction of all inodes as Margin is of the capacity.
func (b Budget) InodeMargin() int64 {
	if b.Usage.Capacity == 0 {
		return 0
	}
	return int64(float64(b.Margin) / float64(b.Usage.Capacity) * float64(b.Usage.Inodes))
}

// demand is everything that is still to be written if a pull is admitted, and the space that can be freed for it.
type demand struct {
	// own is the unwritten space that the pull needs beyond the existing reservations.
	own Need
	// others is the unwritten space of the existing reservations.
	others Need
	// unwritten is the unwritten space of all of the pull's items, including items that other pulls have reserved.
	unwritten Need
	// reclaimable is the space that removing unused images would free.
	reclaimable Need
	requests    Requests
}

// newDemand divides the unwritten space between a claim and the existing reservations.
func newDemand(claim Claim, reserved, unwritten Need) demand {
	d := demand{own: Need{}, others: Need{}, unwritten: Need{}, requests: claim.Requests}
	for key, item := range unwritten {
		claimed, isClaimed := claim.Need[key]
		if isClaimed {
			d.unwritten[key] = item
		}

		// If other pulls have reserved the item too, this pull is charged only for what it claims
		// beyond their reservation.
		own := Item{
			Device: item.Device,
			Bytes:  min(max(claimed.Bytes-reserved[key].Bytes, 0), item.Bytes),
			Inodes: min(max(claimed.Inodes-reserved[key].Inodes, 0), item.Inodes),
		}
		d.own[key] = own
		d.others[key] = Item{Device: item.Device, Bytes: item.Bytes - own.Bytes, Inodes: item.Inodes - own.Inodes}
	}
	return d
}

// checkFit checks whether a pull fits. It fits if this holds on every filesystem, for both bytes and inodes:
//
//	available + reclaimable - unwritten reservations - need - requests >= eviction threshold + margin
//
// If there are several shortfalls, checkFit returns the first that can never fit, or else the first.
func checkFit(budgets []Budget, d demand) (Decision, *Shortfall) {
	decision := Decision{Headroom: map[eviction.FilesystemID]Item{}}
	var worst *Shortfall
	for _, budget := range budgets {
		bytes := d.byteFigures(budget)
		inodes := d.inodeFigures(budget)
		for _, figures := range []*Shortfall{bytes, inodes} {
			if d.fits(figures) {
				continue
			}
			if worst == nil {
				worst = figures
			} else if figures.NeverFits() && !worst.NeverFits() {
				worst = figures
			}
		}

		device := budget.Usage.Device
		decision.Headroom[device] = Item{Device: device, Bytes: bytes.headroom(), Inodes: inodes.headroom()}
	}
	return decision, worst
}

// fits reports whether the pull fits, given the figures for the bytes or the inodes of one filesystem.
//
// A pull that adds nothing always fits, however full the disk is. That matters because kubelet also pulls
// images that the node already has, to check a tag or a credential.
func (d demand) fits(figures *Shortfall) bool {
	// The pod's request is checked while any of its image is unwritten, even if another pull has reserved that space.
	checkRequest := figures.Request > 0 && d.unwritten.On(figures.Device).Bytes > 0
	if figures.Needed <= 0 && !checkRequest {
		return true
	}
	return figures.Missing() <= figures.Reclaimable
}

// byteFigures returns the figures for the bytes of one filesystem, whether or not the pull fits.
func (d demand) byteFigures(budget Budget) *Shortfall {
	usage := budget.Usage
	figures := &Shortfall{
		Path:        usage.Path,
		Device:      usage.Device,
		Capacity:    usage.Capacity,
		Free:        usage.Available,
		Threshold:   budget.Thresholds.Bytes,
		Margin:      budget.Margin,
		Needed:      d.own.On(usage.Device).Bytes,
		Reserved:    d.others.On(usage.Device).Bytes,
		Reclaimable: d.reclaimable.On(usage.Device).Bytes,
	}
	if d.requests.Device == usage.Device {
		figures.Request = d.requests.Own
		figures.OtherRequests = d.requests.Others
	}
	return figures
}

// inodeFigures returns the figures for the inodes of one filesystem, whether or not the pull fits.
func (d demand) inodeFigures(budget Budget) *Shortfall {
	usage := budget.Usage
	figures := &Shortfall{
		Path:        usage.Path,
		Device:      usage.Device,
		Inodes:      true,
		Capacity:    usage.Inodes,
		Free:        usage.InodesFree,
		Threshold:   budget.Thresholds.Inodes,
		Margin:      budget.InodeMargin(),
		Needed:      d.own.On(usage.Device).Inodes,
		Reserved:    d.others.On(usage.Device).Inodes,
		Reclaimable: d.reclaimable.On(usage.Device).Inodes,
	}
	// A filesystem that allocates inodes on demand has no limit on them.
	if usage.Inodes == 0 {
		figures.Needed = 0
	}
	return figures
}
