package ledger

import (
	"fmt"

	"github.com/gpuguard/gpuguard/internal/eviction"
	"github.com/gpuguard/gpuguard/internal/units"
)

// Shortfall is the error for a pull that does not fit. It has the figures for either the bytes or the
// inodes of one filesystem.
type Shortfall struct {
	Path string
	// Inodes is set if the figures are numbers of inodes. Otherwise they are bytes.
	Inodes bool
	// Needed is the space that the pull needs, beyond what is already written or reserved for other pulls.
	Needed int64
	Free   int64
	// Reserved is the space that other pulls have reserved but not yet written.
	Reserved  int64
	Threshold eviction.Level
	Margin    int64
	// Request is the ephemeral storage that the pull's pod has requested but not yet written.
	Request int64
	// OtherRequests is the ephemeral storage that all other pods have requested but not yet written.
	OtherRequests int64
	// Reclaimable is the space that removing unused images would free.
	Reclaimable int64
	Capacity    int64
	Device      eviction.FilesystemID
}

// Error explains the shortfall. The text is public: it appears in Events and in the journal.
func (s *Shortfall) Error() string {
	format := units.Bytes
	if s.Inodes {
		format = units.Inodes
	}

	text := fmt.Sprintf("needed %s, free %s, eviction threshold %s (%s)",
		format(s.Needed), format(s.Free), format(s.Threshold.Value), s.Threshold.Source)
	addIfPositive := func(name string, value int64) {
		if value > 0 {
			text += ", " + name + " " + format(value)
		}
	}
	addIfPositive("margin", s.Margin)
	addIfPositive("reserved for other pulls", s.Reserved)
	addIfPositive("the pod's unwritten ephemeral-storage request", s.Request)
	addIfPositive("other pods' unwritten requests", s.OtherRequests)

	if s.NeverFits() {
		return fmt.Sprintf("%s; it can never fit on this node, where %s holds %s in all", text, s.Path, format(s.Capacity))
	}
	text = fmt.Sprintf("%s; %s must be freed on %s", text, format(s.Missing()), s.Path)
	if s.Reclaimable > 0 {
		text += ", and removing unused images would free only " + format(s.Reclaimable)
	}
	return text
}

// Missing returns how much space must be freed for the pull to fit.
func (s *Shortfall) Missing() int64 {
	return s.Threshold.Value + s.Margin + s.Reserved + s.Needed + s.Request + s.OtherRequests - s.Free
}

// NeverFits reports whether the pull would not fit even if the filesystem were empty.
func (s *Shortfall) NeverFits() bool {
	return s.Capacity > 0 && s.Threshold.Value+s.Margin+s.Needed+s.Request > s.Capacity
}

// headroom returns the free space above the eviction threshold after all pulls are written, but at least the margin.
func (s *Shortfall) headroom() int64 {
	return max(s.Free-s.Reserved-s.Needed-s.Threshold.Value, s.Margin)
}
