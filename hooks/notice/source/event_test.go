package source

import (
	"errors"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"

	"github.com/gpuguard/gpuguard/hooks/notice"
	"github.com/gpuguard/gpuguard/internal/eviction"
)

var epoch = time.Unix(1_000_000, 0).UTC()

func TestNewNotice(t *testing.T) {
	at := func(seconds time.Duration) time.Time { return epoch.Add(seconds * time.Second) }
	standing := notice.Notice{Source: "s", ID: "old", Raised: at(-10), Deadline: at(20)}
	for name, c := range map[string]struct {
		event            event
		raised, deadline time.Time
	}{
		"a repeat":          {event{id: "old", timeLeft: time.Minute}, at(-10), at(20)},
		"another event":     {event{id: "new", timeLeft: time.Minute}, epoch, at(60)},
		"rescheduled":       {event{id: "old", deadline: at(3600)}, at(-10), at(3600)},
		"just overdue":      {event{id: "new", deadline: at(-1)}, epoch, at(30)},
		"overdue, repeated": {event{id: "old", deadline: at(-1)}, at(-10), at(20)},
		"long stale":        {event{id: "new", deadline: at(-3600)}, epoch, at(-3600)},
		"a warning":         {event{id: "new"}, epoch, time.Time{}},
	} {
		n := newNotice("s", c.event, standing, epoch)
		assert.Equal(t, c.raised, n.Raised, name)
		assert.Equal(t, c.deadline, n.Deadline, name)
	}
}

func TestNewNoticeSanitizesTheReason(t *testing.T) {
	n := newNotice("s", event{reason: "a\n\x1b[2J" + strings.Repeat("€", 1000)}, notice.Notice{}, epoch)
	assert.True(t, strings.HasPrefix(n.Reason, "a  [2J€"))
	assert.True(t, utf8.ValidString(n.Reason))
	assert.NoError(t, notice.Store(t.TempDir()).Put(n))
}

func TestTrendObserve(t *testing.T) {
	steady := func(left int64, samples int) (all []int64) {
		for range samples {
			all = append(all, left)
		}
		return all
	}
	for name, c := range map[string]struct {
		left []int64
		// want has a letter for each sample: a warning, no news, or calm.
		want string
	}{
		"near, and steady":    {steady(101, 3), "..."},
		"below":               {[]int64{99, 98}, "W."},
		"falling fast":        {[]int64{1000, 900, 800, 700}, "..W."},
		"falling slowly":      {[]int64{1000, 990, 980, 970}, "...."},
		"one large step":      {[]int64{1000, 1000, 200, 200, 199}, "....."},
		"a save is no relief": {[]int64{99, 500, 99}, "W.."},
		"calm, and again":     {append(append([]int64{99}, steady(5000, 30)...), 99), "W" + strings.Repeat(".", 29) + "cW"},
	} {
		tr, got := &trend{lastPressure: epoch}, ""
		for i, left := range c.left {
			e, err := tr.observe([]eviction.Observation{{Available: left, Capacity: 10_000, Level: 100}}, epoch.Add(time.Duration(i)*pressurePollInterval))
			switch {
			case errors.Is(err, errUnchanged):
				got += "."
			case e != nil:
				got += "W"
			default:
				got += "c"
			}
		}
		assert.Equal(t, c.want, got, name)
	}
}
