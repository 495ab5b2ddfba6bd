package checkpoint

import (
	"time"

	"github.com/gpuguard/gpuguard/hooks/checkpoint/sequence"
	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/journal"
)

// requestMargin ends a hold before kubelet's call to stop the container times out.
const requestMargin = 5 * time.Second

// stopFacts is what is known about a container's stop. The shim gets the same two calls for an
// eviction, for "kubectl delete --force" and for a restart, so these facts must tell them apart.
type stopFacts struct {
	config config.Checkpoint
	// callTime is the time left on containerd's call to stop the container. It is 0 if the call has no deadline.
	callTime time.Duration
	// grace is the grace period of this stop, and podGrace is the grace period that the pod asks for.
	grace, podGrace time.Duration
	pressure        evidence
	// recentPressure is the cause that a standing warning about the node's disk or memory suggests, or "".
	recentPressure journal.Cause
	shuttingDown   bool
	// memoryUsed is the pod's working set. It is measured only under memory pressure.
	memoryUsed int64

	// The fields below come from the agent.
	info PodStopInfo
	// probed is true if the container has a liveness or startup probe.
	probed    bool
	diskUsage PodUsage
}

// mayBeEviction is false if the stop has a known cause that is not an eviction by kubelet.
func (f stopFacts) mayBeEviction() bool {
	return f.info.Deletion != DeletionRequested && !f.info.Restarting && !f.shuttingDown
}

// hasEvictionGrace reports whether kubelet, on its own, gives no more time than on a hard eviction.
func (f stopFacts) hasEvictionGrace() bool {
	return f.mayBeEviction() && f.info.Deletion == DeletionNotRequested && f.grace <= sequence.EvictionGrace
}

// cutShort reports whether kubelet gives the time of a hard eviction to a pod that has asked for more.
func (f stopFacts) cutShort() bool { return f.hasEvictionGrace() && f.grace < f.podGrace }

func (f stopFacts) evictedForPressure() bool {
	// A container whose probe has failed gets the pod's whole grace period, also on a node under pressure.
	mayBeProbe := f.probed && f.grace >= f.podGrace
	return f.mayBeEviction() && (f.pressure.disk || f.pressure.memory) && !mayBeProbe
}

func (f stopFacts) evictedForDisk() bool {
	return !f.pressure.memory && (f.evictedForPressure() || f.evictedAfterPressure())
}

// evictedAfterPressure reports whether kubelet is acting on pressure that has ended since kubelet measured it.
func (f stopFacts) evictedAfterPressure() bool {
	return f.cutShort() && !f.probed && f.recentPressure != ""
}

func (f stopFacts) mayExceedStorageLimit() bool {
	return f.hasEvictionGrace() && len(f.info.StorageLimits) > 0
}

func (f stopFacts) exceedsStorageLimit() bool {
	return f.mayExceedStorageLimit() && f.diskUsage.ExceededLimit != ""
}

// onlyStorageLimitExplains reports whether the pod has too many files to measure in time, and nothing else explains the stop.
func (f stopFacts) onlyStorageLimitExplains() bool {
	return f.mayExceedStorageLimit() && !f.diskUsage.Complete && f.cutShort() && !f.probed
}

// evicted reports whether kubelet is known to be evicting the pod. A short grace period
// alone does not show that, because a failed probe or a restart rule can have one too.
func (f stopFacts) evicted() bool {
	return f.evictedForPressure() || f.evictedAfterPressure() || f.exceedsStorageLimit() || f.onlyStorageLimitExplains()
}

// wholePodStops reports whether kubelet is going to stop the pod's other containers too.
func (f stopFacts) wholePodStops() bool {
	// On a node under pressure, a container with more than an eviction's grace period may only have failed its probe.
	notAProbe := f.grace <= sequence.EvictionGrace || (f.info.Deletion != DeletionUnknown && !f.probed)
	return (f.evicted() && notAProbe) || f.info.Deletion == DeletionRequested || f.info.Cause != ""
}

// cause returns the cause that Kubernetes has stated or that the agent has measured, or "".
func (f stopFacts) cause() (journal.Cause, journal.Detail) {
	if f.info.Cause == "" && f.exceedsStorageLimit() {
		return journal.CauseStorageLimit, ""
	}
	return f.info.Cause, f.info.Detail
}

// holdLimit returns the longest time from the stop for which SIGKILL may be held. It is 0 if SIGKILL may not be held.
func (f stopFacts) holdLimit() time.Duration {
	if !f.evicted() {
		return 0
	}
	limit := f.config.MaxHold.Duration
	if f.callTime > 0 {
		limit = min(limit, f.callTime-requestMargin)
	}
	if f.pressure.memory || (f.recentPressure == journal.CauseMemoryPressure && f.evictedAfterPressure()) {
		limit = min(limit, f.config.MaxHoldMemory.Duration)
	}
	return max(limit, 0)
}
