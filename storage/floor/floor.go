// Package floor says how much of a filesystem a pull must leave free.
package floor

import (
	"github.com/gpuguard/gpuguard/internal/disk"
	"github.com/gpuguard/gpuguard/internal/node"
	"github.com/gpuguard/gpuguard/internal/units"
)

// Level is a floor, with the name of where it comes from.
type Level struct {
	Value  int64
	Source string
}

// Floor is the point at which kubelet starts to evict for one filesystem.
type Floor struct {
	Bytes, Inodes Level
}

// Layout says which filesystems kubelet watches.
type Layout struct {
	NodeFS, ImageFS disk.Device
}

// Of returns the strictest of kubelet's thresholds for a filesystem. Where
// nodefs and imagefs are one disk, both sets apply. An override takes the
// place of those for bytes.
func Of(usage disk.Usage, layout Layout, facts node.Facts, override *units.Amount) Floor {
	var bytes, inodes []node.Signal
	if usage.Device == layout.NodeFS {
		bytes, inodes = append(bytes, node.NodeFSAvailable), append(inodes, node.NodeFSInodes)
	}
	if usage.Device == layout.ImageFS {
		bytes, inodes = append(bytes, node.ImageFSAvailable), append(inodes, node.ImageFSInodes)
	}
	highest := func(total int64, signals []node.Signal) Level {
		value, threshold := facts.Highest(total, signals...)
		if value == 0 {
			return Level{Source: "kubelet has none for this filesystem"}
		}
		return Level{Value: value, Source: threshold.String()}
	}
	floor := Floor{Bytes: highest(usage.Capacity, bytes), Inodes: highest(usage.Inodes, inodes)}
	if override != nil {
		floor.Bytes = Level{Value: override.Of(usage.Capacity), Source: "reserve.floor = " + override.String()}
	}
	return floor
}

// WithInodes returns the floor with the operator's own level for inodes, if there is one.
func (f Floor) WithInodes(usage disk.Usage, override *units.Amount) Floor {
	if override != nil {
		f.Inodes = Level{Value: override.Of(usage.Inodes), Source: "reserve.floor_inodes = " + override.String()}
	}
	return f
}
