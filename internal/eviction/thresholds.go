package eviction

import (
	"github.com/gpuguard/gpuguard/internal/units"
)

// Level is a floor, with the name of where it comes from.
type Level struct {
	Value  int64
	Source string
}

// FilesystemThresholds is the point at which kubelet starts to evict for one filesystem.
type FilesystemThresholds struct {
	Bytes, Inodes Level
}

// Filesystems says which filesystems kubelet watches.
type Filesystems struct {
	NodeFS, ImageFS FilesystemID
}

// ThresholdsFor returns the strictest of kubelet's thresholds for a filesystem. Where
// nodefs and imagefs are one disk, both sets apply. An override takes the
// place of those for bytes.
func ThresholdsFor(usage FilesystemUsage, layout Filesystems, facts NodeConfig, override *units.Amount) FilesystemThresholds {
	var bytes, inodes []Signal
	if usage.Device == layout.NodeFS {
		bytes, inodes = append(bytes, NodeFSAvailable), append(inodes, NodeFSInodes)
	}
	if usage.Device == layout.ImageFS {
		bytes, inodes = append(bytes, ImageFSAvailable), append(inodes, ImageFSInodes)
	}
	highest := func(total int64, signals []Signal) Level {
		value, threshold := facts.HighestThreshold(total, signals...)
		if value == 0 {
			return Level{Source: "kubelet has none for this filesystem"}
		}
		return Level{Value: value, Source: threshold.String()}
	}
	floor := FilesystemThresholds{Bytes: highest(usage.Capacity, bytes), Inodes: highest(usage.Inodes, inodes)}
	if override != nil {
		floor.Bytes = Level{Value: override.Of(usage.Capacity), Source: "reserve.floor = " + override.String()}
	}
	return floor
}

// WithInodes returns the floor with the operator's own level for inodes, if there is one.
func (f FilesystemThresholds) WithInodes(usage FilesystemUsage, override *units.Amount) FilesystemThresholds {
	if override != nil {
		f.Inodes = Level{Value: override.Of(usage.Inodes), Source: "reserve.floor_inodes = " + override.String()}
	}
	return f
}
