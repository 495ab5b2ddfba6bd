package checkpoint

import (
	"slices"
	"time"

	"github.com/gpuguard/gpuguard/internal/eviction"
)

// This file decides when a hold must end, because the node's other pods would pay for it. During a
// hold, the evicted pod keeps its memory and its disk space, and kubelet evicts no other pod.

const (
	// keptShare is the part of a resource that a hold leaves free, of what was free when the hold began.
	// It applies to a resource that is below kubelet's threshold. Any other resource must stay above the threshold.
	keptShare = 2.0 / 3
	// A disk is nearly full below 1/fullDiskDivisor of its size, or below maxFullDiskMargin if that is less.
	fullDiskDivisor   = 100
	maxFullDiskMargin = 1 << 30

	// ownHorizon is how far ahead the held pod's own consumption is extrapolated. SIGKILL ends that consumption at once.
	ownHorizon = time.Second
	// minRateSpan is the shortest time over which a rate is measured.
	minRateSpan = 400 * time.Millisecond
)

// forecast says how the consumption of other pods is extrapolated.
type forecast struct {
	// window is the time over which the rate is measured.
	window time.Duration
	// horizon is the time that kubelet needs after the hold to evict the next pod.
	horizon time.Duration
}

var (
	memoryForecast = forecast{window: time.Second, horizon: 10 * time.Second}
	diskForecast   = forecast{window: 4 * time.Second, horizon: 20 * time.Second}
)

// headroomSample is one measurement of the node and the held pod.
type headroomSample struct {
	at           time.Time
	observations []eviction.Observation
	// ownUsage is a running total of what the held pod has consumed. Only its changes matter.
	ownUsage map[eviction.Resource]int64
}

// headroomWatch follows the node's free memory and disk space during one hold. The zero value is ready to use.
type headroomWatch struct {
	// floors has the least free amount that the hold may leave, for each observation of a sample.
	floors []int64
	// samples covers the longest window, oldest first.
	samples []headroomSample
}

// observe takes in a sample. If the hold must end, it returns the observation that is running out.
func (w *headroomWatch) observe(sample headroomSample) (eviction.Observation, bool) {
	if len(w.floors) != len(sample.observations) {
		w.floors = floorsFor(sample.observations)
		w.samples = nil
	}
	w.samples = append(w.since(sample.at.Add(-diskForecast.window)), sample)
	for i, o := range sample.observations {
		if float64(o.Available)-w.expectedDrop(i) < float64(w.floors[i]) {
			return o, true
		}
	}
	return eviction.Observation{}, false
}

func floorsFor(observations []eviction.Observation) (floors []int64) {
	for _, o := range observations {
		floor := o.Level
		// Kubelet can have two thresholds for the same filesystem.
		if slices.ContainsFunc(observations, func(other eviction.Observation) bool {
			return other.Resource == o.Resource && other.Capacity == o.Capacity && other.BelowThreshold()
		}) {
			floor = int64(keptShare * float64(o.Available))
		}
		if o.Resource == eviction.ResourceBytes {
			floor = max(floor, min(o.Capacity/fullDiskDivisor, maxFullDiskMargin))
		}
		floors = append(floors, floor)
	}
	return floors
}

func (w *headroomWatch) since(start time.Time) []headroomSample {
	return slices.DeleteFunc(slices.Clone(w.samples), func(s headroomSample) bool { return s.at.Before(start) })
}

// expectedDrop returns how much more of observation i would be consumed if the hold ended now.
func (w *headroomWatch) expectedDrop(i int) float64 {
	last := w.samples[len(w.samples)-1]
	f := diskForecast
	if last.observations[i].Resource == eviction.ResourceMemory {
		f = memoryForecast
	}
	samples := w.since(last.at.Add(-f.window))
	first, middle := samples[0], samples[len(samples)/2]
	if len(samples) < 3 || last.at.Sub(first.at) < minRateSpan {
		return 0
	}
	// The lower rate of the two halves counts, so that a single allocation is not taken for a trend.
	return min(f.drop(first, middle, i), f.drop(middle, last, i))
}

// drop extrapolates the consumption of observation i between two samples.
func (f forecast) drop(from, to headroomSample, i int) float64 {
	resource := to.observations[i].Resource
	total := max(from.observations[i].Available-to.observations[i].Available, 0)
	own := min(max(to.ownUsage[resource]-from.ownUsage[resource], 0), total)
	return (float64(own)*ownHorizon.Seconds() + float64(total-own)*f.horizon.Seconds()) / to.at.Sub(from.at).Seconds()
}
