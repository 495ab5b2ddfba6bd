// Package eviction holds kubelet's eviction thresholds, and measures the node's memory
// and filesystems against them in the way that kubelet does.
package eviction

import (
	"time"

	"github.com/gpuguard/gpuguard/internal/statefile"
	"github.com/gpuguard/gpuguard/internal/units"
)

// Signal is one of kubelet's eviction signals.
type Signal string

// The signals that gpuguard follows, under kubelet's names.
const (
	MemoryAvailable  Signal = "memory.available"
	NodeFSAvailable  Signal = "nodefs.available"
	NodeFSInodes     Signal = "nodefs.inodesFree"
	ImageFSAvailable Signal = "imagefs.available"
	ImageFSInodes    Signal = "imagefs.inodesFree"
)

// Threshold is a level, hard or soft, below which kubelet evicts pods.
type Threshold struct {
	Signal Signal       `json:"signal"`
	Level  units.Amount `json:"level"`
}

// String uses kubelet's notation: "imagefs.available<15%".
func (t Threshold) String() string { return string(t.Signal) + "<" + t.Level.String() }

// NodeConfig is the part of kubelet's and containerd's configuration that gpuguard needs. The agent
// publishes it in node.json, so that the shim links none of the code that reads kubelet's files.
type NodeConfig struct {
	// KubeletRoot is on the filesystem that kubelet calls nodefs.
	KubeletRoot string `json:"kubeletRoot"`
	// ImageRoot is on the filesystem that kubelet calls imagefs.
	ImageRoot  string      `json:"imageRoot"`
	Thresholds []Threshold `json:"thresholds"`
	// RequestTimeout is what kubelet adds to a grace period to get the
	// deadline of its call to stop a container.
	RequestTimeout units.Duration `json:"requestTimeout"`
	// ParallelPulls is set unless kubelet pulls one image at a time.
	ParallelPulls bool `json:"parallelPulls,omitempty"`
	// Source says where the thresholds come from. It is empty for upstream's defaults.
	Source string `json:"source,omitempty"`
}

// DefaultNodeConfig describes an upstream kubelet and containerd with no settings.
func DefaultNodeConfig() NodeConfig {
	return NodeConfig{
		KubeletRoot: "/var/lib/kubelet",
		ImageRoot:   "/var/lib/containerd",
		Thresholds: []Threshold{
			{MemoryAvailable, units.Amount{Absolute: 100 << 20}},
			{NodeFSAvailable, units.Amount{Percent: 10}},
			{NodeFSInodes, units.Amount{Percent: 5}},
			{ImageFSAvailable, units.Amount{Percent: 15}},
			{ImageFSInodes, units.Amount{Percent: 5}},
		},
		RequestTimeout: units.Duration{Duration: 2 * time.Minute},
	}
}

// LoadNodeConfig returns the published facts, or the defaults where no agent has
// published any.
func LoadNodeConfig(path string) NodeConfig {
	facts, err := statefile.Load[NodeConfig](path)
	if err != nil {
		return DefaultNodeConfig()
	}
	return facts
}

// HighestThreshold returns the strictest threshold among some signals, resolved
// against their total. It is 0 when kubelet watches none of them.
func (f NodeConfig) HighestThreshold(total int64, signals ...Signal) (level int64, source Threshold) {
	for _, threshold := range f.Thresholds {
		for _, signal := range signals {
			if resolved := threshold.Level.Of(total); threshold.Signal == signal && resolved > level {
				level, source = resolved, threshold
			}
		}
	}
	return level, source
}
