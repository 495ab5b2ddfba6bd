package gate

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/gpuguard/gpuguard/internal/eviction"
	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/units"
	"github.com/gpuguard/gpuguard/storage/imagestore"
	"github.com/gpuguard/gpuguard/storage/ledger"
	"github.com/gpuguard/gpuguard/storage/watchdog"
)

type stopReason int

const (
	nearThreshold stopReason = iota
	// crowding is a pull past its estimate, in the space that others have reserved.
	crowding
	stalled
	podDeleted
)

// stop is why the gate cancelled a pull.
type stop struct {
	why stopReason
	// With nearThreshold and crowding, these say what ran short.
	resource  resource
	path      string
	free      int64
	threshold eviction.Level
	// distance is how far above the eviction threshold the pull was stopped.
	margin, distance int64

	// These are the pull's state when it was stopped.
	at       time.Time
	usage    imagestore.UsageByKey
	progress watchdog.Progress
	// overran is set if the lack is down to what the pull itself wrote beyond its estimate.
	overran bool
}

func (s *stop) Error() string {
	format := units.Bytes
	if s.resource.inodes {
		format = units.Inodes
	}
	disk := fmt.Sprintf("free %s on %s, eviction threshold %s (%s)", format(s.free), s.path, format(s.threshold.Value), s.threshold.Source)
	written := units.Bytes(s.progress.Download.Done + s.progress.Unpack.Done)
	switch {
	case s.why == podDeleted:
		return "its pod is gone, and another pull needs its room or its turn"
	case s.why == stalled:
		return fmt.Sprintf("nothing of it has arrived for %s, and it is holding up other pulls", units.Seconds(s.progress.LastObserved.Sub(s.progress.LastChange)))
	case s.why == crowding && !s.overran:
		return "its size is not known or was underestimated, and the room that is left is reserved for other pulls: " + disk
	case s.why == crowding:
		return fmt.Sprintf("it is larger than estimated and takes the room of other pulls: it has written %s; %s", written, disk)
	case s.overran:
		return fmt.Sprintf("it is larger than estimated: it has written %s; %s", written, disk)
	}
	return fmt.Sprintf("the disk is filling: %s", disk)
}

// outranImageGC reports whether the pull would have gone on had images been removed faster.
func (s *stop) outranImageGC(p *pull) bool {
	return s.why == nearThreshold && p.decision.NeedsImageGC && !s.overran
}

// stop cancels a pull, once. In audit mode it only reports that it would have.
func (a *Admission) stop(ctx context.Context, p *pull, s *stop) {
	first := false
	a.tracker.locked(func() {
		if first = p.stopped == nil; first {
			s.at, s.progress, s.usage = time.Now(), p.progress, a.tracker.usageOf(p.need)
			s.overran, p.stopped = s.exceededEstimate(s.usage, p.need), s
		}
	})
	switch {
	case !first:
	case p.audited():
		go a.reportAudit(p.logging(ctx), p, "cancel the pull of image %q: %v", p.image, s)
	default:
		p.cancel(s)
	}
}

// exceededEstimate reports whether a pull is over its estimate by a real part of the margin, which is there for small errors.
func (s *stop) exceededEstimate(usageByKey imagestore.UsageByKey, need ledger.Need) bool {
	return overrun(usageByKey, need, s.resource) > s.margin/4
}

// overrun returns how much the layers have written beyond their estimates, all together.
func overrun(usageByKey imagestore.UsageByKey, need ledger.Need, r resource) int64 {
	return r.of(usageByKey.Written(need).On(r.device)) + r.of(usageByKey.Unwritten(need).On(r.device)) - r.of(need.On(r.device))
}

// explain journals a cancelled pull, and returns the error for its pod.
func (a *Admission) explain(ctx context.Context, p *pull, s *stop) error {
	err := fmt.Errorf("cancelled the pull of image %q: %w", p.image, s)
	entry := journal.Entry{Kind: journal.KindPullCancelled, Cause: journal.CauseImageTooLarge}
	switch {
	case s.why == podDeleted:
		entry.Cause = journal.CauseDeletion
	case s.why == stalled:
		entry.Cause = journal.CausePullStalled
	case !s.overran:
		if use, found := a.fillingPod(ctx, p.layout); found {
			err = fmt.Errorf("%w; pod %s has written %s", err, use.Pod, units.Bytes(use.Written))
		}
	}
	entry.Message = err.Error()
	a.report(ctx, p, entry)
	return err
}

// cancelOverruns ends a pull that has outgrown its estimate, before the watchdog has to end the others with it.
func (a *Admission) cancelOverruns(ctx context.Context) {
	var (
		pulls      []*pull
		usageByKey imagestore.UsageByKey
	)
	a.tracker.locked(func() {
		pulls = a.tracker.running()
		usageByKey = a.tracker.usageOf(needOf(pulls))
	})
	// Skip the check while image GC is pending, because free space is then expected to be too low.
	if len(pulls) < 2 || slices.ContainsFunc(pulls, func(p *pull) bool { return p.decision.NeedsImageGC }) {
		return
	}
	budgets, _ := pulls[len(pulls)-1].layout.Budgets()
	unwritten := usageByKey.Unwritten(needOf(pulls))
	for _, budget := range budgets {
		r := resource{device: budget.Usage.Device}
		missing := budget.Thresholds.Bytes.Value + budget.Margin/2 + unwritten.On(r.device).Bytes - budget.Usage.Available
		for _, p := range pulls {
			excess := overrun(usageByKey, p.need, r)
			if _, writes := a.tracker.headroom(p, r); p.sizeUnknown() && writes {
				// What it writes cannot be told from a pod's writes, and it has no reservation.
				excess = missing
			}
			// Only one whose own excess accounts for the lack, and whose end helps another.
			if p.cancel != nil && !p.exemption.Critical && missing > 0 && excess > 0 && excess >= missing/2 && !covers(p.need, unwritten) {
				a.stop(ctx, p, &stop{why: crowding, resource: r, path: budget.Usage.Path, free: budget.Usage.Available, threshold: budget.Thresholds.Bytes, margin: budget.Margin, distance: budget.Margin})
				return
			}
		}
	}
}
