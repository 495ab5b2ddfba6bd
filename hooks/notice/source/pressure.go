package source

import (
	"context"
	"time"

	"github.com/gpuguard/gpuguard/internal/eviction"
	"github.com/gpuguard/gpuguard/internal/units"
)

const (
	pressurePeriod = 2 * time.Second
	// trendWindow is the past that a speed is taken from, and horizon the future that it is trusted for.
	trendWindow = 10 * time.Second
	horizon     = 30 * time.Second
	// calm is how long a warning outlasts its ground, so that a job's own save does not bring the next.
	calm = time.Minute
)

func pressureFeeds(facts func() eviction.NodeConfig) []feed {
	watch := func(name string, measure func(eviction.NodeConfig) []eviction.Observation) feed {
		t := &trend{alarmed: time.Now()}
		return feed{name, pressurePeriod, func(context.Context) (*event, error) { return t.observe(measure(facts()), time.Now()) }}
	}
	return []feed{watch("disk", eviction.ObserveDisks), watch("memory", eviction.ObserveMemory)}
}

type sample struct {
	at     time.Time
	gauges []eviction.Observation
}

// trend warns of gauges that are heading for their threshold, or are past it.
type trend struct {
	samples []sample
	// alarmed is when there was last ground for a warning. It starts as the
	// present, since one from before the agent's restart may stand.
	alarmed time.Time
	warned  bool
}

func (t *trend) observe(gauges []eviction.Observation, now time.Time) (*event, error) {
	t.samples = append(t.samples, sample{now, gauges})
	for now.Sub(t.samples[0].at) > trendWindow+pressurePeriod/2 || len(t.samples[0].gauges) != len(gauges) {
		t.samples = t.samples[1:]
	}
	for i, g := range gauges {
		reason := ""
		if left, falling := t.timeLeft(i); g.BelowThreshold() {
			reason = g.String()
		} else if falling && left < horizon {
			reason = g.String() + ", which at this speed is " + units.Seconds(left.Round(time.Second)) + " away"
		} else {
			continue
		}
		if t.alarmed = now; t.warned {
			break
		}
		t.warned = true
		return &event{id: "pressure", reason: reason}, nil
	}
	if now.Sub(t.alarmed) < calm {
		return nil, errNoNews
	}
	t.warned = false
	return nil, nil
}

// timeLeft returns how far off a gauge's threshold is. One step down, as of a
// large allocation, is no trend.
func (t *trend) timeLeft(i int) (left time.Duration, falling bool) {
	first, last := t.samples[0], t.samples[len(t.samples)-1]
	fall, largest := first.gauges[i].Available-last.gauges[i].Available, int64(0)
	for step := range len(t.samples) - 1 {
		largest = max(largest, t.samples[step].gauges[i].Available-t.samples[step+1].gauges[i].Available)
	}
	g := last.gauges[i]
	if g.Level == 0 || fall <= 0 || largest > fall*9/10 {
		return 0, false
	}
	windows := min(float64(g.Available-g.Level)/float64(fall), 1000)
	return time.Duration(windows * float64(last.at.Sub(first.at))), true
}
