package agent

import (
	"maps"
	"sync"
	"time"
)

// claimLifetime is how long a claim lasts if it is not released. It is the longest timeout of awaitCause.
const claimLifetime = causeTimeout + maxGracePeriod

// podTask is work that the agent does once for a pod, although each container of the pod triggers it.
type podTask int

const (
	// taskAwaitCause is polling the API server for the cause of the pod's stop.
	taskAwaitCause podTask = iota
	// taskRecordCause is writing that cause to the journal.
	taskRecordCause
	// taskRecordNotice is the same for a notice. A pod can outlive a notice, and stop later for another cause.
	taskRecordNotice
)

type claimKey struct {
	task   podTask
	podUID string
}

// claimTable records which tasks a goroutine has already taken on. The zero value is an empty table.
type claimTable struct {
	// mu guards claimedAt. No other lock is taken, and no slow work is done, while it is held.
	mu        sync.Mutex
	claimedAt map[claimKey]time.Time
}

// tryClaim claims a task and returns true, unless the task is already claimed. It also removes expired claims.
func (t *claimTable) tryClaim(key claimKey) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	maps.DeleteFunc(t.claimedAt, func(_ claimKey, claimedAt time.Time) bool {
		return time.Since(claimedAt) > claimLifetime
	})
	if _, claimed := t.claimedAt[key]; claimed {
		return false
	}
	if t.claimedAt == nil {
		t.claimedAt = map[claimKey]time.Time{}
	}
	t.claimedAt[key] = time.Now()
	return true
}

// release allows the task to be claimed again.
func (t *claimTable) release(key claimKey) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.claimedAt, key)
}
