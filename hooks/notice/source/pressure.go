package source

import (
	"context"
	"time"

	"github.com/gpuguard/gpuguard/internal/eviction"
	"github.com/gpuguard/gpuguard/internal/units"
)

const (
	pressurePollInterval = 2 * time.Second
	// trendWindow is the past that a speed is taken from, and horizon the future that it is trusted for.
	trendWindow     = 10 * time.Second
	forecastHorizon = 30 * time.Second
	// warningCooldown is how long a warning outlasts its ground, so that a job's own save does not bring the next.
	warningCooldown = time.Minute
)

func pressureFeeds(facts func() eviction.NodeConfig) []feed {
	watch := func(name string, measure func(eviction.NodeConfig) []eviction.Observation) feed {
		t := &trend{lastPressure: time.Now()}
		return feed{name, pressurePollInterval, func(context.Context) (*event, error) { return t.observe(measure(facts()), time.Now()) }}
	}
	return []feed{watch("disk", eviction.ObserveDisks), watch("memory", eviction.ObserveMemory)}
}

type sample struct {
	at           time.Time
	observations []eviction.Observation
}

// trend warns of gauges that are heading for their threshold, or are past it.
type trend struct {
	samples []sample
	// lastPressure is when there was last ground for a warning. It starts as the
	// present, since one from before the agent's restart may stand.
	lastPressure time.Time
	warned       bool
}

func (t *trend) observe(gauges []eviction.Observation, now time.Time) (*event, error) {
	t.samples = append(t.samples, sample{now, gauges})
	for now.Sub(t.samples[0].at) > trendWindow+pressurePollInterval/2 || len(t.samples[0].observations) != len(gauges) {
		t.samples = t.samples[1:]
	}
	for i, g := range gauges {
		reason := ""
		if left, falling := t.timeToThreshold(i); g.BelowThreshold() {
			reason = g.String()
		} else if falling && left < forecastHorizon {
			reason = g.String() + ", which at this speed is " + units.Seconds(left.Round(time.Second)) + " away"
		} else {
			continue
		}
		if t.lastPressure = now; t.warned {
			break
		}
		t.warned = true
		return &event{id: "pressure", reason: reason}, nil
	}
	if now.Sub(t.lastPressure) < warningCooldown {
		return nil, errUnchanged
	}
	t.warned = false
	return nil, nil
}

// timeToThreshold returns how far off a gauge's threshold is. One step down, as of a
// large allocation, is no trend.
func (t *trend) timeToThreshold(i int) (left time.Duration, falling bool) {
	first, last := t.samples[0], t.samples[len(t.samples)-1]
	fall, largest := first.observations[i].Available-last.observations[i].Available, int64(0)
	for step := range len(t.samples) - 1 {
		largest = max(largest, t.samples[step].observations[i].Available-t.samples[step+1].observations[i].Available)
	}
	g := last.observations[i]
	if g.Level == 0 || fall <= 0 || largest > fall*9/10 {
		return 0, false
	}
	windows := min(float64(g.Available-g.Level)/float64(fall), 1000)
	return time.Duration(windows * float64(last.at.Sub(first.at))), true
}
