package eviction

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/gpuguard/gpuguard/internal/cgroup"
	"github.com/gpuguard/gpuguard/internal/units"
)

// Resource is something that kubelet evicts pods for.
type Resource string

// The resources that are measured.
const (
	ResourceMemory Resource = "memory"
	ResourceBytes  Resource = "disk"
	ResourceInodes Resource = "inodes"
)

// Observation is what is left of a resource in one place.
type Observation struct {
	Resource Resource
	// Where completes "so much free".
	Where               string
	Available, Capacity int64
	// Level is Threshold as a quantity, and 0 where kubelet has none.
	Level     int64
	Threshold Threshold
}

// BelowThreshold reports whether kubelet would evict.
func (g Observation) BelowThreshold() bool { return g.Level > 0 && g.Available < g.Level }

func (g Observation) String() string {
	format := units.Bytes
	if g.Resource == ResourceInodes {
		format = units.Inodes
	}
	return fmt.Sprintf("%s free %s, and kubelet evicts below %s (%s)", format(g.Available), g.Where, format(g.Level), g.Threshold)
}

func newObservation(facts NodeConfig, signal Signal, resource Resource, where string, left, total int64) Observation {
	level, threshold := facts.HighestThreshold(total, signal)
	return Observation{Resource: resource, Where: where, Available: left, Capacity: total, Level: level, Threshold: threshold}
}

func dropUnmeasured(gauges ...Observation) []Observation {
	return slices.DeleteFunc(gauges, func(g Observation) bool { return g.Capacity == 0 })
}

// ObserveDisks measures kubelet's two filesystems. What cannot be measured is left out.
func ObserveDisks(facts NodeConfig) []Observation {
	images, _ := MeasureFilesystem(facts.ImageRoot)
	root, _ := MeasureFilesystem(facts.KubeletRoot)
	return dropUnmeasured(
		newObservation(facts, ImageFSAvailable, ResourceBytes, "on "+images.Path, images.Available, images.Capacity),
		newObservation(facts, NodeFSAvailable, ResourceBytes, "on "+root.Path, root.Available, root.Capacity),
		newObservation(facts, ImageFSInodes, ResourceInodes, "on "+images.Path, images.InodesFree, images.Inodes),
		newObservation(facts, NodeFSInodes, ResourceInodes, "on "+root.Path, root.InodesFree, root.Inodes),
	)
}

// ObserveMemory measures the machine's memory, and the pods' share, which runs out
// first where some is reserved for the system.
func ObserveMemory(facts NodeConfig) []Observation {
	meminfo, _ := os.ReadFile("/proc/meminfo")
	total, available := parseMeminfo(string(meminfo))
	gauges := dropUnmeasured(newObservation(facts, MemoryAvailable, ResourceMemory, "in memory", available, total))
	if limit, left := cgroup.PodsMemory(); limit > 0 && limit < total {
		gauges = append(gauges, newObservation(facts, MemoryAvailable, ResourceMemory, "of the memory for pods", left, limit))
	}
	return gauges
}

// parseMeminfo comes near kubelet's figure, which unlike MemAvailable counts
// the active page cache as used.
func parseMeminfo(text string) (total, available int64) {
	for line := range strings.Lines(text) {
		name, value, _ := strings.Cut(line, ":")
		kibibytes, _ := strconv.ParseInt(strings.TrimSuffix(strings.TrimSpace(value), " kB"), 10, 64)
		switch name {
		case "MemTotal":
			total = kibibytes << 10
		case "MemFree", "Inactive(file)":
			available += kibibytes << 10
		}
	}
	return total, available
}
