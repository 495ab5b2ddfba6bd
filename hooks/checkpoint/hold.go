package checkpoint

import (
	"time"

	"github.com/gpuguard/gpuguard/internal/config"
)

// Deletion is what the API server says of a stopping pod.
type Deletion int

const (
	// DeletionUnknown means that no answer came in time.
	DeletionUnknown Deletion = iota
	// DeletionRequested means that the pod is being deleted, or is gone.
	DeletionRequested
	// DeletionNotRequested means that kubelet is acting on its own.
	DeletionNotRequested
)

// requestMargin ends a hold before kubelet's call to stop the container times out.
const requestMargin = 5 * time.Second

// holdInputs is what decides whether SIGKILL may be held. To the shim, an
// eviction and "kubectl delete --force" are the same two calls.
type holdInputs struct {
	config config.Checkpoint
	// callTime is the time left on the call to stop, and 0 if it has no deadline.
	callTime time.Duration
	grace    time.Duration
	pressure evidence
	deletion Deletion
}

// evicted reports whether kubelet seems to be evicting the pod. A storage-limit
// eviction leaves no trace on the node, only its short grace.
func (f holdInputs) evicted() bool {
	return f.deletion != DeletionRequested &&
		(f.pressure.disk || f.pressure.memory || f.deletion == DeletionNotRequested && f.grace <= evictionGrace)
}

// limit returns the longest hold, counted from the stop, or 0 for none.
func (f holdInputs) limit() time.Duration {
	if !f.evicted() {
		return 0
	}
	limit := f.config.MaxHold.Duration
	if f.callTime > 0 {
		limit = min(limit, f.callTime-requestMargin)
	}
	if f.pressure.memory {
		limit = min(limit, f.config.MaxHoldMemory.Duration)
	}
	return max(limit, 0)
}

// realGrace recovers the grace period from the time left on containerd's call,
// whose deadline is kubelet's: the grace plus its request timeout. Other
// callers use other margins, and get the fallback.
func realGrace(left, requestTimeout, fallback time.Duration) time.Duration {
	// Kubelet counts whole seconds, and the call has been under way for a moment.
	if grace := (left - requestTimeout + time.Second - 1).Truncate(time.Second); grace > 0 {
		return grace
	}
	return fallback
}
