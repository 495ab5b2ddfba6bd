package gate

import (
	"context"
	"slices"
	"time"

	"github.com/gpuguard/gpuguard/internal/containerd"
	"github.com/gpuguard/gpuguard/storage/ledger"
)

const (
	rememberedStalls = 256
	// maxStallDoublings takes the default timeout past containerd's own five minutes.
	maxStallDoublings = 3
)

// stallTimeout doubles with each cancellation, so that a registry which is merely slow to begin gets its turn.
func (a *Admission) stallTimeout(p *pull) time.Duration {
	return p.config.Reserve.StallTimeout.Duration << a.timesStalled(p)
}

func (a *Admission) timesStalled(p *pull) int {
	remembered, _ := a.stalls.Get(p.image)
	times, _ := remembered.(int)
	return times
}

func (a *Admission) stopStalled(ctx context.Context, p *pull) {
	a.stalls.Add(p.image, min(a.timesStalled(p)+1, maxStallDoublings))
	a.stop(ctx, p, &stop{why: stalled})
}

// stalledPulls returns those that the gate can end, the oldest first.
func (t *pullTracker) stalledPulls() []*pull {
	pulls := slices.DeleteFunc(t.running(), func(p *pull) bool {
		return p.cancel == nil || !p.progress.Stalled(p.stallTimeout)
	})
	slices.SortStableFunc(pulls, func(a, b *pull) int { return a.started.Compare(b.started) })
	return pulls
}

// cancelStalls ends a stalled pull that others wait for: in kubelet's queue, or
// in containerd, for a shared layer or for one of its few download slots.
func (a *Admission) cancelStalls(ctx context.Context, layout *storageLayout) {
	var stalls, all []*pull
	a.tracker.locked(func() {
		stalls, all = a.tracker.stalledPulls(), slices.DeleteFunc(a.tracker.running(), (*pull).viaVerifier)
	})
	if len(stalls) == 0 {
		return
	}
	first := stalls[0]
	// Pulls of the very same layers gain nothing by each other's end.
	othersWait := len(stalls) == len(all) && slices.ContainsFunc(stalls, func(p *pull) bool {
		return p.image != first.image && (p.sizeUnknown() || !covers(first.need, p.need))
	})
	if !othersWait && len(a.queuedPods(ctx, layout, first)) == 0 {
		return
	}
	a.stopStalled(ctx, first)
	// The others get their full time, now that the way may be free.
	a.tracker.locked(func() {
		for _, p := range stalls[1:] {
			p.progress.LastChange = p.progress.LastObserved
		}
	})
}

// queuedPods returns the UIDs of the other pods that may be waiting for kubelet's one pull.
func (a *Admission) queuedPods(ctx context.Context, layout *storageLayout, p *pull) (uids []string) {
	if layout.nodeConfig.ParallelPulls || p.pod.UID == "" {
		return nil
	}
	pods, _ := containerd.ListPods(ctx, a.Containerd)
	for uid, pod := range pods {
		if uid != p.pod.UID && pod.Ready && len(pod.Containers) == 0 {
			uids = append(uids, uid)
		}
	}
	return uids
}

// cancelBlockers ends the abandoned and the stalled pulls if their space is all that another
// pull lacks, and reports whether it did.
func (a *Admission) cancelBlockers(ctx context.Context, p *pull, shortfall *ledger.Shortfall) bool {
	if shortfall.NeverFits() || p.audited() {
		return false
	}
	var abandoned, blockers []*pull
	a.tracker.locked(func() {
		abandoned = slices.DeleteFunc(a.tracker.running(), func(other *pull) bool { return !other.abandoned || other.image == p.image })
		stalls := slices.DeleteFunc(a.tracker.stalledPulls(), func(other *pull) bool { return slices.Contains(abandoned, other) })
		blockers = slices.DeleteFunc(slices.Concat(abandoned, stalls), (*pull).audited)
	})
	r := resource{device: shortfall.Device, inodes: shortfall.Inodes}
	for count := 1; count <= len(blockers); count++ {
		if r.of(needOf(blockers[:count]).On(r.device)) < shortfall.Missing()-shortfall.Reclaimable {
			continue
		}
		for _, blocker := range blockers[:count] {
			if slices.Contains(abandoned, blocker) {
				a.stop(ctx, blocker, &stop{why: podDeleted})
			} else {
				a.stopStalled(ctx, blocker)
			}
			select {
			case <-blocker.ended:
				a.awaitCleanUp(ctx, blocker)
			case <-ctx.Done():
			}
		}
		return true
	}
	return false
}
