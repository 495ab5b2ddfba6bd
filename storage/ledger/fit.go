package ledger

import (
	"fmt"

	"github.com/gpuguard/gpuguard/internal/eviction"
	"github.com/gpuguard/gpuguard/internal/units"
)

// Budget is one filesystem's room for pulls.
type Budget struct {
	Usage      eviction.FilesystemUsage
	Thresholds eviction.FilesystemThresholds
	// Margin is the bytes kept above the floor, against errors of the estimate.
	Margin int64
}

// InodeMargin is the same share of the inodes as Margin is of the bytes.
func (b Budget) InodeMargin() int64 {
	if b.Usage.Capacity == 0 {
		return 0
	}
	return int64(float64(b.Margin) / float64(b.Usage.Capacity) * float64(b.Usage.Inodes))
}

// Shortfall is why a pull does not fit.
type Shortfall struct {
	Path string
	// Inodes is set if the figures count inodes, and not bytes.
	Inodes bool
	Needed int64
	Free   int64
	// Reserved is what other pulls have yet to write.
	Reserved  int64
	Threshold eviction.Level
	Margin    int64
	// Request is what the pull's pod has asked for and not yet written, and
	// OtherRequests the same of the other pods.
	Request, OtherRequests int64
	// Reclaimable is what removing unused images would free.
	Reclaimable int64
	Capacity    int64
	Device      eviction.FilesystemID
}

func (s *Shortfall) Error() string {
	format := units.Bytes
	if s.Inodes {
		format = units.Inodes
	}
	text := fmt.Sprintf("needed %s, free %s, eviction threshold %s (%s)", format(s.Needed), format(s.Free), format(s.Threshold.Value), s.Threshold.Source)
	for _, term := range []struct {
		name  string
		value int64
	}{
		{"margin", s.Margin},
		{"reserved for other pulls", s.Reserved},
		{"the pod's unwritten ephemeral-storage request", s.Request},
		{"other pods' unwritten requests", s.OtherRequests},
	} {
		if term.value > 0 {
			text += ", " + term.name + " " + format(term.value)
		}
	}
	if s.NeverFits() {
		return fmt.Sprintf("%s; it can never fit on this node, where %s holds %s in all", text, s.Path, format(s.Capacity))
	}
	text = fmt.Sprintf("%s; %s must be freed on %s", text, format(s.Missing()), s.Path)
	if s.Reclaimable > 0 {
		text += ", and removing unused images would free only " + format(s.Reclaimable)
	}
	return text
}

// Missing returns how much has to be freed.
func (s *Shortfall) Missing() int64 {
	return s.Threshold.Value + s.Margin + s.Reserved + s.Needed + s.Request + s.OtherRequests - s.Free
}

// NeverFits reports whether the pull would not fit even on an empty filesystem.
func (s *Shortfall) NeverFits() bool {
	return s.Capacity > 0 && s.Threshold.Value+s.Margin+s.Needed+s.Request > s.Capacity
}

// demand is all that is yet to be written, and what can be removed for it.
type demand struct {
	own, others, reclaimable Need
	requests                 Requests
	// lacking is all that the pull lacks, with what others have reserved of it.
	lacking Need
}

// judge admits a pull if, on every filesystem and for bytes and inodes alike,
//
//	available + reclaimable − unwritten reservations − need − requests ≥ floor + margin.
//
// A pull that adds nothing always passes, however full the disk: kubelet pulls
// images that it has, to check a tag or a credential.
func checkFit(budgets []Budget, d demand) (Decision, *Shortfall) {
	grant := Decision{Headroom: map[eviction.FilesystemID]Item{}}
	var first *Shortfall
	for _, budget := range budgets {
		usage := budget.Usage
		needed, reserved, reclaimable := d.own.On(usage.Device), d.others.On(usage.Device), d.reclaimable.On(usage.Device)
		bytes := &Shortfall{
			Path: usage.Path, Device: usage.Device, Capacity: usage.Capacity, Free: usage.Available, Threshold: budget.Thresholds.Bytes, Margin: budget.Margin,
			Needed: needed.Bytes, Reserved: reserved.Bytes, Reclaimable: reclaimable.Bytes,
		}
		if d.requests.Device == usage.Device {
			bytes.Request, bytes.OtherRequests = d.requests.Own, d.requests.Others
		}
		inodes := &Shortfall{
			Path: usage.Path, Device: usage.Device, Inodes: true, Capacity: usage.Inodes, Free: usage.InodesFree, Threshold: budget.Thresholds.Inodes, Margin: budget.InodeMargin(),
			Needed: needed.Inodes, Reserved: reserved.Inodes, Reclaimable: reclaimable.Inodes,
		}
		if usage.Inodes == 0 {
			inodes.Needed = 0
		}
		for _, s := range []*Shortfall{bytes, inodes} {
			if (s.Needed > 0 || s.Request > 0 && d.lacking.On(s.Device).Bytes > 0) && s.Missing() > s.Reclaimable && (first == nil || s.NeverFits() && !first.NeverFits()) {
				first = s
			}
		}
		grant.Headroom[usage.Device] = Item{Device: usage.Device, Bytes: bytes.headroom(), Inodes: inodes.headroom()}
	}
	return grant, first
}

func (s *Shortfall) headroom() int64 {
	return max(s.Free-s.Reserved-s.Needed-s.Threshold.Value, s.Margin)
}
