package ledger

import (
	"fmt"

	"github.com/gpuguard/gpuguard/internal/disk"
	"github.com/gpuguard/gpuguard/internal/units"
	"github.com/gpuguard/gpuguard/storage/floor"
)

// Budget is one filesystem's room for pulls.
type Budget struct {
	Usage disk.Usage
	Floor floor.Floor
	// Margin is the bytes kept above the floor, against errors of the estimate.
	Margin int64
}

// Shortfall is why a pull does not fit.
type Shortfall struct {
	Path string
	// Inodes is set if the figures count inodes, and not bytes.
	Inodes bool
	Needed int64
	Free   int64
	// Reserved is what other pulls have yet to write.
	Reserved int64
	Floor    floor.Level
	Margin   int64
}

func (s *Shortfall) Error() string {
	format := units.Bytes
	if s.Inodes {
		format = units.Inodes
	}
	text := fmt.Sprintf("needed %s, free %s, eviction threshold %s (%s)", format(s.Needed), format(s.Free), format(s.Floor.Value), s.Floor.Source)
	if s.Margin > 0 {
		text += ", margin " + format(s.Margin)
	}
	if s.Reserved > 0 {
		text += ", reserved for other pulls " + format(s.Reserved)
	}
	return fmt.Sprintf("%s; %s must be freed on %s", text, format(s.missing()), s.Path)
}

func (s *Shortfall) missing() int64 {
	return s.Floor.Value + s.Margin + s.Reserved + s.Needed - s.Free
}

// judge admits a pull if, on every filesystem and for bytes and inodes alike,
//
//	available − unwritten reservations − need ≥ floor + margin.
//
// A pull that adds nothing always passes, however full the disk: kubelet pulls
// images that it has, to check a tag or a credential.
func judge(budgets []Budget, own, others Need) *Shortfall {
	for _, budget := range budgets {
		usage := budget.Usage
		needed, reserved := own.on(usage.Device), others.on(usage.Device)
		bytes := &Shortfall{
			Path: usage.Path, Needed: needed.Bytes, Free: usage.Available, Reserved: reserved.Bytes,
			Floor: budget.Floor.Bytes, Margin: budget.Margin,
		}
		if bytes.Needed > 0 && bytes.missing() > 0 {
			return bytes
		}
		inodes := &Shortfall{
			Path: usage.Path, Inodes: true, Needed: needed.Inodes, Free: usage.InodesFree, Reserved: reserved.Inodes,
			Floor: budget.Floor.Inodes,
		}
		if usage.Inodes > 0 && inodes.Needed > 0 && inodes.missing() > 0 {
			return inodes
		}
	}
	return nil
}

func (n Need) on(device disk.Device) (total Item) {
	for _, item := range n {
		if item.Device == device {
			total.Bytes += item.Bytes
			total.Inodes += item.Inodes
		}
	}
	return total
}
