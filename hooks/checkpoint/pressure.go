package checkpoint

import (
	"fmt"
	"os"
	"strconv"
	"strings"

	"github.com/gpuguard/gpuguard/internal/cgroup"
	"github.com/gpuguard/gpuguard/internal/disk"
	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/node"
	"github.com/gpuguard/gpuguard/internal/units"
)

// maxFullMargin caps the 1% of a disk at which it counts as about to fill.
const maxFullMargin = 1 << 30

// gauges is what the node has left. What could not be measured is zero.
type gauges struct {
	nodeFS, imageFS              disk.Usage
	memoryTotal, memoryAvailable int64
	// With memory reserved for the system, the pods' share runs out first.
	podsLimit, podsAvailable int64
}

// pressure is the node's own evidence of an eviction. Kubelet publishes its
// reason only after the kill.
type pressure struct {
	disk, memory bool
	// diskFull means that a longer hold would harm every pod.
	diskFull bool
	evidence []string
}

func (p pressure) cause() journal.Cause {
	switch {
	case p.memory:
		return journal.CauseMemoryPressure
	case p.disk:
		return journal.CauseDiskPressure
	default:
		return journal.CauseUnknown
	}
}

func measure(facts node.Facts) gauges {
	var g gauges
	g.nodeFS, _ = disk.Measure(facts.KubeletRoot)
	g.imageFS, _ = disk.Measure(facts.ImageRoot)
	meminfo, _ := os.ReadFile("/proc/meminfo")
	g.memoryTotal, g.memoryAvailable = parseMeminfo(string(meminfo))
	g.podsLimit, g.podsAvailable = cgroup.PodsMemory()
	return g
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

// compare holds the gauges against kubelet's thresholds.
func (g gauges) compare(facts node.Facts) pressure {
	var p pressure
	below := func(signal node.Signal, where string, left, total int64, format func(int64) string) bool {
		level, threshold := facts.Highest(total, signal)
		if total == 0 || left >= level {
			return false
		}
		p.evidence = append(p.evidence, fmt.Sprintf("%s free %s, and kubelet evicts below %s (%s)", format(left), where, format(level), threshold))
		return true
	}
	p.memory = below(node.MemoryAvailable, "in memory", g.memoryAvailable, g.memoryTotal, units.Bytes) ||
		g.podsLimit < g.memoryTotal && below(node.MemoryAvailable, "of the memory for pods", g.podsAvailable, g.podsLimit, units.Bytes)
	for _, fs := range []struct {
		disk.Usage
		bytes, inodes node.Signal
	}{{g.imageFS, node.ImageFSAvailable, node.ImageFSInodes}, {g.nodeFS, node.NodeFSAvailable, node.NodeFSInodes}} {
		p.disk = p.disk || below(fs.bytes, "on "+fs.Path, fs.Available, fs.Capacity, units.Bytes) ||
			below(fs.inodes, "on "+fs.Path, fs.InodesFree, fs.Inodes, units.Inodes)
		p.diskFull = p.diskFull || fs.Available < min(fs.Capacity/100, maxFullMargin)
	}
	return p
}
