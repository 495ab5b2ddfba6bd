package eviction

import (
	"github.com/gpuguard/gpuguard/internal/units"
)

// Level is an eviction threshold in bytes or inodes.
type Level struct {
	Value int64
	// Source says where the value comes from, for messages: a kubelet threshold or a gpuguard setting.
	Source string
}

// FilesystemThresholds has the free bytes and inodes of one filesystem below which kubelet evicts pods.
type FilesystemThresholds struct {
	Bytes  Level
	Inodes Level
}

// Filesystems identifies the two filesystems that kubelet monitors. They can be the same filesystem.
type Filesystems struct {
	NodeFS  FilesystemID
	ImageFS FilesystemID
}

// ThresholdsFor returns kubelet's highest thresholds for a filesystem. If the filesystem is both nodefs and
// imagefs, the thresholds of both apply. If override (reserve.floor) is not nil, it replaces the threshold for bytes.
func ThresholdsFor(
	usage FilesystemUsage, filesystems Filesystems, nodeConfig NodeConfig, override *units.Amount,
) FilesystemThresholds {
	var byteSignals, inodeSignals []Signal
	if usage.Device == filesystems.NodeFS {
		byteSignals = append(byteSignals, NodeFSAvailable)
		inodeSignals = append(inodeSignals, NodeFSInodes)
	}
	if usage.Device == filesystems.ImageFS {
		byteSignals = append(byteSignals, ImageFSAvailable)
		inodeSignals = append(inodeSignals, ImageFSInodes)
	}

	thresholds := FilesystemThresholds{
		Bytes:  nodeConfig.highestLevel(usage.Capacity, byteSignals),
		Inodes: nodeConfig.highestLevel(usage.Inodes, inodeSignals),
	}
	if override != nil {
		thresholds.Bytes = Level{Value: override.Of(usage.Capacity), Source: "reserve.floor = " + override.String()}
	}
	return thresholds
}

// highestLevel returns the result of [NodeConfig.HighestThreshold] as a Level.
func (c NodeConfig) highestLevel(total int64, signals []Signal) Level {
	value, threshold := c.HighestThreshold(total, signals...)
	if value == 0 {
		return Level{Source: "kubelet has none for this filesystem"}
	}
	return Level{Value: value, Source: threshold.String()}
}

// WithInodes returns f with the threshold for inodes replaced by override (reserve.floor_inodes), if it is not nil.
func (f FilesystemThresholds) WithInodes(usage FilesystemUsage, override *units.Amount) FilesystemThresholds {
	if override != nil {
		f.Inodes = Level{Value: override.Of(usage.Inodes), Source: "reserve.floor_inodes = " + override.String()}
	}
	return f
}
