package checkpoint

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/gpuguard/gpuguard/internal/eviction"
)

func TestHeadroomWatch(t *testing.T) {
	const (
		disk, memory = eviction.ResourceBytes, eviction.ResourceMemory
		level, whole = 1000, 90
	)
	// A consumption gives the megabytes that have been used by a time.
	type consumption func(seconds float64) float64
	steady := func(rate float64) consumption { return func(seconds float64) float64 { return rate * seconds } }
	jump := func(size float64) consumption {
		return func(seconds float64) float64 { return size * min(max(seconds-5, 0)*100, 1) }
	}
	for name, tc := range map[string]struct {
		resource    eviction.Resource
		free        float64
		own, others consumption
		wantSeconds float64
	}{
		"a quiet node":                           {disk, 900, steady(0), steady(0), whole},
		"a slow neighbour":                       {disk, 900, steady(0), steady(1), whole},
		"a runaway neighbour":                    {disk, 900, steady(0), steady(20), 0.4},
		"a neighbour's single file":              {disk, 900, steady(0), jump(100), whole},
		"a neighbour's single large file":        {disk, 900, steady(0), jump(400), 5.1},
		"the checkpoint itself, until a third":   {disk, 900, steady(20), steady(0), 14},
		"a pod that would cause disk pressure":   {disk, 1500, steady(20), steady(0), 24},
		"a neighbour whose memory grows":         {memory, 90, steady(0), steady(10), 0.4},
		"a neighbour that grows on an easy node": {memory, 9000, steady(0), steady(10), whole},
	} {
		var watch headroomWatch
		seconds := 0.0
		for ; seconds < whole; seconds += holdPollInterval.Seconds() {
			free := tc.free - tc.own(seconds) - tc.others(seconds)
			observation := eviction.Observation{Resource: tc.resource, Available: int64(free * 1e6), Capacity: 1e10, Level: level * 1e6}
			_, mustEnd := watch.observe(headroomSample{
				at:           time.Unix(0, 0).Add(time.Duration(seconds * float64(time.Second))),
				observations: []eviction.Observation{observation},
				ownUsage:     map[eviction.Resource]int64{tc.resource: int64(tc.own(seconds) * 1e6)},
			})
			if mustEnd {
				break
			}
		}
		assert.InDelta(t, tc.wantSeconds, seconds, 0.2, name)
	}
}
