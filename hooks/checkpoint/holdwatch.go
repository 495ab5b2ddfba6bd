package checkpoint

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/gpuguard/gpuguard/internal/cgroup"
	"github.com/gpuguard/gpuguard/internal/eviction"
)

// watchHold measures the node, and shortens a hold that has begun to endanger other pods. The caller holds mu.
func (s *Supervisor) watchHold() {
	if s.holdWatch == nil {
		s.holdWatch = &headroomWatch{}
	}
	running := s.running()
	sample := headroomSample{
		at:           time.Now(),
		observations: s.env.Observe(s.env.NodeConfig()),
		ownUsage:     map[eviction.Resource]int64{eviction.ResourceMemory: podWorkingSet(running[0])},
	}
	for _, c := range running {
		sample.ownUsage[eviction.ResourceBytes] += bytesWritten(c.group)
	}

	if weigh(sample.observations).memory {
		s.machine.LimitHold(s.config.MaxHoldMemory.Duration)
	}
	scarce, mustEnd := s.holdWatch.observe(sample)
	if !mustEnd {
		return
	}
	for _, c := range running {
		if stop, _ := c.state.Stop(); stop.Hold > 0 && !c.state.Killed() {
			s.record(c, holdEndEntry(scarce))
		}
	}
	s.machine.LimitHold(0)
}

// podWorkingSet returns the memory usage of the container's pod, or 0 if it is not known.
func podWorkingSet(c *container) int64 {
	if c.group == nil {
		return 0
	}
	pod, found := c.group.PodParent(c.Pod.UID)
	if !found {
		return 0
	}
	return pod.WorkingSet()
}

// bytesWritten returns how many bytes a container's processes, and the children that they have waited for, have written to files.
func bytesWritten(group *cgroup.Group) (total int64) {
	for _, pid := range processesOf(group) {
		counters, _ := os.ReadFile(fmt.Sprintf("/proc/%d/io", pid))
		for line := range strings.Lines(string(counters)) {
			if value, found := strings.CutPrefix(line, "write_bytes:"); found {
				written, _ := strconv.ParseInt(strings.TrimSpace(value), 10, 64)
				total += written
			}
		}
	}
	return total
}

// preferForOOMKill makes a held container the kernel's first choice if memory runs out
// between two measurements. Without the hold, the container would have been killed already.
func preferForOOMKill(group *cgroup.Group) {
	for _, pid := range processesOf(group) {
		// The write fails if the process has exited.
		_ = os.WriteFile(fmt.Sprintf("/proc/%d/oom_score_adj", pid), []byte("1000"), 0)
	}
}

// processesOf returns no PIDs if the cgroup is not known or cannot be read.
func processesOf(group *cgroup.Group) []int {
	if group == nil {
		return nil
	}
	pids, _ := group.PIDs()
	return pids
}
