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

// Resource is a resource of the node. Kubelet evicts pods when the resource runs low.
type Resource string

// The resources that gpuguard measures.
const (
	ResourceMemory Resource = "memory"
	ResourceBytes  Resource = "disk"
	ResourceInodes Resource = "inodes"
)

// Observation is a measurement of one eviction signal, together with kubelet's threshold for that signal.
type Observation struct {
	Resource Resource
	// Where says what was measured, such as "on /var/lib/kubelet" or "in memory". String prints it after "free".
	Where     string
	Available int64
	Capacity  int64
	// Level is Threshold in bytes or inodes. It is 0 if kubelet has no threshold for the signal.
	Level     int64
	Threshold Threshold
}

// BelowThreshold reports whether the available amount is low enough for kubelet to evict pods.
func (o Observation) BelowThreshold() bool { return o.Level > 0 && o.Available < o.Level }

// BelowReclaimTarget reports whether kubelet would keep evicting pods if the threshold had been crossed earlier.
func (o Observation) BelowReclaimTarget() bool {
	return o.Threshold.hasMinimumReclaim() && o.Available < o.Threshold.reclaimTarget(o.Capacity)
}

// String describes the observation in a sentence for Events and journal entries.
func (o Observation) String() string {
	format := units.Bytes
	if o.Resource == ResourceInodes {
		format = units.Inodes
	}
	return fmt.Sprintf("%s free %s, and kubelet evicts below %s (%s)",
		format(o.Available), o.Where, format(o.Level), o.Threshold)
}

// observe returns the Observation for a measurement of signal, with the threshold that c has for that signal.
func (c NodeConfig) observe(signal Signal, resource Resource, where string, available, capacity int64) Observation {
	level, threshold := c.HighestThreshold(capacity, signal)
	return Observation{
		Resource:  resource,
		Where:     where,
		Available: available,
		Capacity:  capacity,
		Level:     level,
		Threshold: threshold,
	}
}

// dropUnmeasured removes the observations whose capacity is 0. Either the measurement
// failed, or the filesystem has no fixed number of inodes.
func dropUnmeasured(observations ...Observation) []Observation {
	return slices.DeleteFunc(observations, func(o Observation) bool { return o.Capacity == 0 })
}

// Observe measures the node's memory and disks.
func Observe(nodeConfig NodeConfig) []Observation {
	return slices.Concat(ObserveMemory(nodeConfig), ObserveDisks(nodeConfig))
}

// ObserveDisks measures the free bytes and inodes of imagefs and nodefs. It omits what it cannot measure.
func ObserveDisks(nodeConfig NodeConfig) []Observation {
	imageFS, _ := MeasureFilesystem(nodeConfig.ImageRoot)
	nodeFS, _ := MeasureFilesystem(nodeConfig.KubeletRoot)
	return dropUnmeasured(
		nodeConfig.observe(ImageFSAvailable, ResourceBytes, "on "+imageFS.Path, imageFS.Available, imageFS.Capacity),
		nodeConfig.observe(NodeFSAvailable, ResourceBytes, "on "+nodeFS.Path, nodeFS.Available, nodeFS.Capacity),
		nodeConfig.observe(ImageFSInodes, ResourceInodes, "on "+imageFS.Path, imageFS.InodesFree, imageFS.Inodes),
		nodeConfig.observe(NodeFSInodes, ResourceInodes, "on "+nodeFS.Path, nodeFS.InodesFree, nodeFS.Inodes),
	)
}

// ObserveMemory measures the machine's memory. If kubelet reserves memory for the system, the cgroup that
// contains all pods has a lower limit and runs out of memory first, so ObserveMemory measures that cgroup too.
func ObserveMemory(nodeConfig NodeConfig) []Observation {
	meminfo, _ := os.ReadFile("/proc/meminfo")
	total, available := parseMeminfo(string(meminfo))
	observations := dropUnmeasured(nodeConfig.observe(MemoryAvailable, ResourceMemory, "in memory", available, total))

	podsLimit, podsAvailable := cgroup.PodsMemory()
	if podsLimit > 0 && podsLimit < total {
		pods := nodeConfig.observe(MemoryAvailable, ResourceMemory, "of the memory for pods", podsAvailable, podsLimit)
		observations = append(observations, pods)
	}
	return observations
}

// parseMeminfo returns the total and the available memory in bytes, from the content of /proc/meminfo. The available
// memory approximates kubelet's memory.available, which, unlike MemAvailable, counts the active page cache as used.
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
