// Package eviction holds kubelet's eviction thresholds, and measures the node's memory
// and filesystems against them in the way that kubelet does.
package eviction

import (
	"slices"
	"time"

	"github.com/gpuguard/gpuguard/internal/statefile"
	"github.com/gpuguard/gpuguard/internal/units"
)

// Signal is one of kubelet's eviction signals.
type Signal string

// The eviction signals that gpuguard measures. The values are kubelet's names for them.
const (
	MemoryAvailable  Signal = "memory.available"
	NodeFSAvailable  Signal = "nodefs.available"
	NodeFSInodes     Signal = "nodefs.inodesFree"
	ImageFSAvailable Signal = "imagefs.available"
	ImageFSInodes    Signal = "imagefs.inodesFree"
)

// Threshold is a hard or soft eviction threshold. Kubelet evicts pods when the signal is below the level.
type Threshold struct {
	Signal Signal       `json:"signal"`
	Level  units.Amount `json:"level"`
	// MinimumReclaim is kubelet's evictionMinimumReclaim for the signal.
	MinimumReclaim units.Amount `json:"minimumReclaim,omitzero"`
	// Reclaiming is true if the signal has been below Level, and kubelet keeps
	// evicting pods until the signal is above Level plus MinimumReclaim.
	Reclaiming bool `json:"reclaiming,omitempty"`
}

// String formats the threshold in kubelet's notation, such as "imagefs.available<15%".
func (t Threshold) String() string {
	text := string(t.Signal) + "<" + t.Level.String()
	if t.Reclaiming {
		text += " plus a minimum reclaim of " + t.MinimumReclaim.String()
	}
	return text
}

// of returns the absolute level below which kubelet evicts pods now. Percentages refer to total.
func (t Threshold) of(total int64) int64 {
	if t.Reclaiming {
		return t.reclaimTarget(total)
	}
	return t.Level.Of(total)
}

func (t Threshold) reclaimTarget(total int64) int64 {
	return t.Level.Of(total) + t.MinimumReclaim.Of(total)
}

func (t Threshold) hasMinimumReclaim() bool { return t.MinimumReclaim != units.Amount{} }

// NodeConfig is the part of kubelet's and containerd's configuration that gpuguard needs. The agent
// publishes it in node.json, so that the shim does not need to link the code that reads kubelet's files.
type NodeConfig struct {
	// KubeletRoot is kubelet's root directory. Kubelet calls its filesystem nodefs.
	KubeletRoot string `json:"kubeletRoot"`
	// ImageRoot is a directory on the filesystem that holds the images. Kubelet calls that filesystem imagefs.
	ImageRoot  string      `json:"imageRoot"`
	Thresholds []Threshold `json:"thresholds"`
	// RequestTimeout is kubelet's runtimeRequestTimeout. The timeout of kubelet's
	// StopContainer call is the grace period plus RequestTimeout.
	RequestTimeout units.Duration `json:"requestTimeout"`
	// ShutdownGrace is the time that kubelet's graceful node shutdown gives to ordinary pods. It is 0 if kubelet has none.
	ShutdownGrace units.Duration `json:"shutdownGrace,omitzero"`
	// ImageGCOff is true if kubelet's collection of unused images is turned off.
	ImageGCOff bool `json:"imageGCOff,omitempty"`
	// ImageMinimumAge is kubelet's imageMinimumGCAge. It is 0 if that setting has its default.
	ImageMinimumAge units.Duration `json:"imageMinimumAge,omitzero"`
	// ParallelPulls is false if kubelet pulls one image at a time.
	ParallelPulls bool `json:"parallelPulls,omitempty"`
	// Source says where the thresholds were read from. It is empty if they are kubelet's upstream defaults.
	Source string `json:"source,omitempty"`
}

// DefaultNodeConfig returns the upstream defaults of kubelet and containerd.
func DefaultNodeConfig() NodeConfig {
	return NodeConfig{
		KubeletRoot: "/var/lib/kubelet",
		ImageRoot:   "/var/lib/containerd",
		Thresholds: []Threshold{
			{Signal: MemoryAvailable, Level: units.Amount{Absolute: 100 << 20}},
			{Signal: NodeFSAvailable, Level: units.Amount{Percent: 10}},
			{Signal: NodeFSInodes, Level: units.Amount{Percent: 5}},
			{Signal: ImageFSAvailable, Level: units.Amount{Percent: 15}},
			{Signal: ImageFSInodes, Level: units.Amount{Percent: 5}},
		},
		RequestTimeout: units.Duration{Duration: 2 * time.Minute},
	}
}

// LoadNodeConfig returns the node config that the agent has published at path.
// It returns the defaults if the file is missing or cannot be read.
func LoadNodeConfig(path string) NodeConfig {
	nodeConfig, err := statefile.Load[NodeConfig](path)
	if err != nil {
		return DefaultNodeConfig()
	}
	return nodeConfig
}

// HighestThreshold returns the highest threshold for any of the signals, and its level as an absolute
// number. Percentages refer to total. The level is 0 if kubelet has no threshold for these signals.
func (c NodeConfig) HighestThreshold(total int64, signals ...Signal) (level int64, highest Threshold) {
	for _, threshold := range c.Thresholds {
		if !slices.Contains(signals, threshold.Signal) {
			continue
		}
		absolute := threshold.of(total)
		if absolute > level {
			level = absolute
			highest = threshold
		}
	}
	return level, highest
}

// HasMinimumReclaim reports whether any threshold has a minimum reclaim.
func (c NodeConfig) HasMinimumReclaim() bool {
	return slices.ContainsFunc(c.Thresholds, Threshold.hasMinimumReclaim)
}

// ReclaimingSignals returns the signals for which kubelet is reclaiming.
func (c NodeConfig) ReclaimingSignals() (signals []Signal) {
	for _, threshold := range c.Thresholds {
		if threshold.Reclaiming {
			signals = append(signals, threshold.Signal)
		}
	}
	return signals
}

// WithReclaiming returns a copy of c in which kubelet is reclaiming for exactly the given signals.
func (c NodeConfig) WithReclaiming(signals []Signal) NodeConfig {
	c.Thresholds = slices.Clone(c.Thresholds)
	for i, threshold := range c.Thresholds {
		c.Thresholds[i].Reclaiming = threshold.hasMinimumReclaim() && slices.Contains(signals, threshold.Signal)
	}
	return c
}
