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

// guard cancels the pulls that are about to take a filesystem to its floor. It
// calls nothing but statfs, so it keeps pace when containerd is slow to answer.
func (a *Admission) guard(ctx context.Context) {
	gauges := map[resource]*watchdog.FreeSpaceMonitor{}
	for pause := time.Duration(0); a.flight.toGuard.wait(ctx, pause); {
		var pulls []*pull
		a.flight.locked(func() { pulls = a.flight.running() })
		if pause = 0; len(pulls) == 0 {
			clear(gauges)
			continue
		}
		pause = watchdog.MaxPollInterval
		measured := map[eviction.FilesystemID]bool{}
		for _, p := range pulls {
			for _, budget := range p.budgets {
				if !measured[budget.Usage.Device] {
					measured[budget.Usage.Device] = true
					read(gauges, budget.Usage.Path)
				}
				pause = min(pause, a.check(ctx, p, budget, gauges))
			}
		}
		a.pause.Store(int64(pause))
	}
}

func (a *Admission) guardPause() time.Duration { return time.Duration(a.pause.Load()) }

func read(gauges map[resource]*watchdog.FreeSpaceMonitor, path string) {
	usage, err := eviction.MeasureFilesystem(path)
	if err != nil {
		return
	}
	for _, r := range resourcesOf(usage) {
		if gauges[r] == nil {
			gauges[r] = &watchdog.FreeSpaceMonitor{}
		}
		gauges[r].Observe(r.free(usage), time.Now())
	}
}

// check stops a pull that has reached its line on one filesystem, and otherwise returns when to look again.
func (a *Admission) check(ctx context.Context, p *pull, budget ledger.Budget, gauges map[resource]*watchdog.FreeSpaceMonitor) time.Duration {
	pause := watchdog.MaxPollInterval
	if p.cancel == nil || !p.blind() && p.need.On(budget.Usage.Device) == (ledger.Item{Device: budget.Usage.Device}) {
		return pause
	}
	for _, r := range resourcesOf(budget.Usage) {
		gauge := gauges[r]
		if gauge == nil {
			continue
		}
		limit, level, fastest := watchdog.Limit{Threshold: budget.Thresholds.Bytes.Value, Margin: budget.Margin}, budget.Thresholds.Bytes, watchdog.BytesPerSecond
		if r.inodes {
			limit, level, fastest = watchdog.Limit{Threshold: budget.Thresholds.Inodes.Value, Margin: budget.InodeMargin()}, budget.Thresholds.Inodes, watchdog.InodesPerSecond
		}
		var exposed bool
		limit.Headroom, exposed = a.flight.exposure(p, r)
		if line := gauge.CancelLevel(limit); exposed && gauge.Free < line {
			a.stop(ctx, p, &stop{why: nearFloor, resource: r, path: budget.Usage.Path, free: gauge.Free, floor: level, margin: limit.Margin, distance: line - limit.Threshold})
			break
		}
		pause = min(pause, gauge.PollInterval(limit, fastest))
	}
	return pause
}

// exposure returns what a pull was meant to leave over the floor, and whether it adds to the disk at all.
func (f *flight) exposure(p *pull, r resource) (spare int64, writes bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if p.blind() {
		// It has no reservation to keep to. But it may add nothing, and then a full disk is no reason to end it.
		return math.MaxInt64, p.writes
	}
	if left, judged := p.spare[r.device]; judged {
		return r.of(left), true
	}
	return math.MaxInt64, true
}
