package gate

import (
	"context"
	"math"
	"time"

	"github.com/gpuguard/gpuguard/internal/eviction"
	"github.com/gpuguard/gpuguard/storage/ledger"
	"github.com/gpuguard/gpuguard/storage/watchdog"
)

// resource is the bytes or the inodes of one filesystem.
type resource struct {
	device eviction.FilesystemID
	inodes bool
}

func (r resource) of(item ledger.Item) int64 {
	if r.inodes {
		return item.Inodes
	}
	return item.Bytes
}

func (r resource) free(usage eviction.FilesystemUsage) int64 {
	return r.of(ledger.Item{Bytes: usage.Available, Inodes: usage.InodesFree})
}

func resourcesOf(usage eviction.FilesystemUsage) []resource {
	if usage.Inodes == 0 {
		return []resource{{device: usage.Device}}
	}
	return []resource{{device: usage.Device}, {device: usage.Device, inodes: true}}
}

// runWatchdog cancels the pulls that are about to take a filesystem to its eviction threshold. It
// calls nothing but statfs, so it keeps pace when containerd is slow to answer.
func (a *Admission) runWatchdog(ctx context.Context) {
	monitors := map[resource]*watchdog.FreeSpaceMonitor{}
	for pause := time.Duration(0); a.tracker.wakeWatchdog.wait(ctx, pause); {
		var pulls []*pull
		a.tracker.locked(func() { pulls = a.tracker.running() })
		if pause = 0; len(pulls) == 0 {
			clear(monitors)
			continue
		}
		pause = watchdog.MaxPollInterval
		measured := map[eviction.FilesystemID]bool{}
		for _, p := range pulls {
			for _, budget := range p.budgets {
				if !measured[budget.Usage.Device] {
					measured[budget.Usage.Device] = true
					read(monitors, budget.Usage.Path)
				}
				pause = min(pause, a.check(ctx, p, budget, monitors))
			}
		}
		a.lastWatchdogInterval.Store(int64(pause))
	}
}

func (a *Admission) watchdogInterval() time.Duration {
	return time.Duration(a.lastWatchdogInterval.Load())
}

func read(monitors map[resource]*watchdog.FreeSpaceMonitor, path string) {
	usage, err := eviction.MeasureFilesystem(path)
	if err != nil {
		return
	}
	for _, r := range resourcesOf(usage) {
		if monitors[r] == nil {
			monitors[r] = &watchdog.FreeSpaceMonitor{}
		}
		monitors[r].Observe(r.free(usage), time.Now())
	}
}

// check stops a pull that has reached its line on one filesystem, and otherwise returns when to look again.
func (a *Admission) check(ctx context.Context, p *pull, budget ledger.Budget, monitors map[resource]*watchdog.FreeSpaceMonitor) time.Duration {
	pause := watchdog.MaxPollInterval
	if p.cancel == nil || !p.sizeUnknown() && p.need.On(budget.Usage.Device) == (ledger.Item{Device: budget.Usage.Device}) {
		return pause
	}
	for _, r := range resourcesOf(budget.Usage) {
		monitor := monitors[r]
		if monitor == nil {
			continue
		}
		limit, level, fastest := watchdog.Limit{Threshold: budget.Thresholds.Bytes.Value, Margin: budget.Margin}, budget.Thresholds.Bytes, watchdog.BytesPerSecond
		if r.inodes {
			limit, level, fastest = watchdog.Limit{Threshold: budget.Thresholds.Inodes.Value, Margin: budget.InodeMargin()}, budget.Thresholds.Inodes, watchdog.InodesPerSecond
		}
		var writes bool
		limit.Headroom, writes = a.tracker.headroom(p, r)
		if line := monitor.CancelLevel(limit); writes && monitor.Free < line {
			a.stop(ctx, p, &stop{why: nearThreshold, resource: r, path: budget.Usage.Path, free: monitor.Free, threshold: level, margin: limit.Margin, distance: line - limit.Threshold})
			break
		}
		pause = min(pause, monitor.PollInterval(limit, fastest))
	}
	return pause
}

// headroom returns what a pull was meant to leave above the eviction threshold, and whether it adds to the disk at all.
func (t *pullTracker) headroom(p *pull, r resource) (spare int64, writes bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if p.sizeUnknown() {
		// It has no reservation to keep to. But it may add nothing, and then a full disk is no reason to end it.
		return math.MaxInt64, p.writes
	}
	if left, known := p.headroom[r.device]; known {
		return r.of(left), true
	}
	return math.MaxInt64, true
}
