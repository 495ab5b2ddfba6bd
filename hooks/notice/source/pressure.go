package source

import (
	"context"
	"time"

	"github.com/gpuguard/gpuguard/hooks/notice"
	"github.com/gpuguard/gpuguard/internal/eviction"
	"github.com/gpuguard/gpuguard/internal/units"
)

const (
	pressurePollInterval = 2 * time.Second
	// trendWindow is the period over which the rate of consumption is measured.
	trendWindow = 10 * time.Second
	// forecastHorizon is how far ahead that rate is extrapolated. A resource
	// causes a warning if it would reach its eviction threshold within this time.
	forecastHorizon = 30 * time.Second
	// warningCooldown is how long a warning stays after the pressure has ended,
	// so that the checkpoint that a workload then writes does not cause a second warning.
	warningCooldown = time.Minute
	// quickDropPolls defines a quick drop: this many such drops would reach the eviction threshold.
	quickDropPolls = 150
	// maxForecastWindows caps a forecast, as a multiple of the measured period,
	// so that it cannot overflow a [time.Duration].
	maxForecastWindows = 1000
)

// Node gives the pressure feeds what they need to know about the node.
type Node struct {
	Config func() eviction.NodeConfig
	// SizedPullIsWriting reports whether an image pull is writing that is known to fit on the disk.
	SizedPullIsWriting func(context.Context) bool
}

// pressureFeeds returns the feeds that warn before kubelet evicts pods for disk or memory pressure.
func pressureFeeds(node Node) []feed {
	disk := &trend{lastPressure: time.Now()}
	readDisk := func(ctx context.Context) (*event, error) {
		observations := eviction.ObserveDisks(node.Config())
		// Such a pull stops writing before the threshold, so its speed says nothing about an eviction.
		if disk.droppedQuickly(observations) && node.SizedPullIsWriting(ctx) {
			disk.forgetSamples()
		}
		return disk.observe(observations, time.Now())
	}
	memory := &trend{lastPressure: time.Now()}
	readMemory := func(context.Context) (*event, error) {
		return memory.observe(eviction.ObserveMemory(node.Config()), time.Now())
	}
	return []feed{
		{name: notice.SourceDisk, interval: pressurePollInterval, read: readDisk},
		{name: notice.SourceMemory, interval: pressurePollInterval, read: readMemory},
	}
}

type sample struct {
	at           time.Time
	observations []eviction.Observation
}

// trend detects resources that are below their eviction threshold or are approaching it quickly.
type trend struct {
	// samples covers the last trendWindow, oldest first. The observations of
	// different samples are matched by their index.
	samples []sample
	// lastPressure is the last time at which there was a reason to warn. It starts
	// as the current time, because a warning from before the agent restarted may
	// still be active and must not be withdrawn at once.
	lastPressure time.Time
	// warned is true from the time observe returns a warning until the cooldown ends.
	warned bool
}

// observe records a sample. It returns a warning when pressure begins, nil when
// there has been no pressure for warningCooldown, and errUnchanged otherwise.
func (t *trend) observe(observations []eviction.Observation, now time.Time) (*event, error) {
	t.addSample(observations, now)

	if reason, ok := t.pressureReason(observations); ok {
		t.lastPressure = now
		if !t.warned {
			t.warned = true
			return &event{id: "pressure", reason: reason}, nil
		}
	}
	if now.Sub(t.lastPressure) < warningCooldown {
		return nil, errUnchanged
	}
	t.warned = false
	return nil, nil
}

// droppedQuickly reports whether a resource has dropped since the last sample, at a speed that can contribute to a warning.
func (t *trend) droppedQuickly(observations []eviction.Observation) bool {
	if len(t.samples) == 0 {
		return false
	}
	previous := t.samples[len(t.samples)-1].observations
	for i, current := range observations[:min(len(observations), len(previous))] {
		drop := previous[i].Available - current.Available
		if drop > 0 && (current.Available-current.Level)/drop < quickDropPolls {
			return true
		}
	}
	return false
}

// forgetSamples keeps the consumption so far out of the forecast.
func (t *trend) forgetSamples() { t.samples = nil }

// addSample appends a sample. It drops the oldest samples while they are outside
// the window or have a different number of resources.
func (t *trend) addSample(observations []eviction.Observation, now time.Time) {
	// Half an interval allows for polls that are slightly late.
	const maxAge = trendWindow + pressurePollInterval/2

	t.samples = append(t.samples, sample{at: now, observations: observations})
	for now.Sub(t.samples[0].at) > maxAge || len(t.samples[0].observations) != len(observations) {
		t.samples = t.samples[1:]
	}
}

// pressureReason describes the first resource that is below its eviction
// threshold or will reach it within forecastHorizon. It returns false if there
// is no such resource.
func (t *trend) pressureReason(observations []eviction.Observation) (string, bool) {
	for i, observation := range observations {
		timeLeft, falling := t.timeToThreshold(i)
		switch {
		case observation.BelowThreshold():
			return observation.String(), true
		case falling && timeLeft < forecastHorizon:
			seconds := units.Seconds(timeLeft.Round(time.Second))
			return observation.String() + ", which at this speed is " + seconds + " away", true
		}
	}
	return "", false
}

// timeToThreshold estimates how long resource i will take to reach its eviction
// threshold. falling is false if the resource has no threshold or no downward
// trend. A single drop, such as one large allocation, is not a trend.
func (t *trend) timeToThreshold(i int) (timeLeft time.Duration, falling bool) {
	first, last := t.samples[0], t.samples[len(t.samples)-1]
	current := last.observations[i]
	totalDrop := first.observations[i].Available - current.Available

	var largestDrop int64
	for step := range len(t.samples) - 1 {
		drop := t.samples[step].observations[i].Available - t.samples[step+1].observations[i].Available
		largestDrop = max(largestDrop, drop)
	}
	mostlyOneDrop := largestDrop > totalDrop*9/10
	if current.Level == 0 || totalDrop <= 0 || mostlyOneDrop {
		return 0, false
	}

	windows := min(float64(current.Available-current.Level)/float64(totalDrop), maxForecastWindows)
	return time.Duration(windows * float64(last.at.Sub(first.at))), true
}
