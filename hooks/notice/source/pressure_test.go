package source

import (
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/gpuguard/gpuguard/internal/eviction"
)

func TestTrendObserve(t *testing.T) {
	const threshold = 100
	for name, tc := range map[string]struct {
		available []int64
		// want has one character for each sample: "W" for a warning, "." for
		// errUnchanged, and "c" for nil, which clears the warning.
		want string
	}{
		"steady just above the threshold": {available: []int64{101, 101, 101}, want: "..."},
		"below the threshold":             {available: []int64{99, 98}, want: "W."},
		"falling fast":                    {available: []int64{1000, 900, 800, 700}, want: "..W."},
		"falling slowly":                  {available: []int64{1000, 990, 980, 970}, want: "...."},
		"one large drop":                  {available: []int64{1000, 1000, 200, 200, 199}, want: "....."},
		"brief recovery":                  {available: []int64{99, 500, 99}, want: "W.."},
		"new pressure after the cooldown": {
			available: slices.Concat([]int64{99}, slices.Repeat([]int64{5000}, 30), []int64{99}),
			want:      "W" + strings.Repeat(".", 29) + "cW",
		},
	} {
		tr := &trend{lastPressure: epoch}
		var got strings.Builder
		for i, available := range tc.available {
			observations := []eviction.Observation{{Available: available, Capacity: 10_000, Level: threshold}}
			e, err := tr.observe(observations, epoch.Add(time.Duration(i)*pressurePollInterval))
			switch {
			case errors.Is(err, errUnchanged):
				got.WriteString(".")
			case e != nil:
				got.WriteString("W")
			default:
				got.WriteString("c")
			}
		}
		assert.Equal(t, tc.want, got.String(), name)
	}
}

func TestTrendDroppedQuickly(t *testing.T) {
	observe := func(available int64) []eviction.Observation {
		return []eviction.Observation{{Available: available, Capacity: 1e6, Level: 1000}}
	}
	tr := &trend{}
	assert.False(t, tr.droppedQuickly(observe(1)), "there is no earlier sample")
	tr.addSample(observe(100_000), epoch)
	assert.False(t, tr.droppedQuickly(observe(100_000)))
	assert.False(t, tr.droppedQuickly(observe(99_990)))
	assert.True(t, tr.droppedQuickly(observe(95_000)))
}
