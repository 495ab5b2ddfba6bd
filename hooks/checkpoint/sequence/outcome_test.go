package sequence

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/gpuguard/gpuguard/hooks/notice"
)

func TestInterrupted(t *testing.T) {
	// The workload's timeout is 120 s.
	const soon, late, muchLater = 30, 121, 5000
	warning := func(s *sim, _ *Container) { s.at(0, s.warn) }
	withdrawn := func(s *sim, _ *Container) { s.at(0, s.notify(time.Minute), s.withdraw) }
	acknowledged := func(s *sim, c *Container) { s.at(0, s.notify(time.Minute), s.answers(c), s.withdraw) }
	for name, tc := range map[string]struct {
		id     string
		play   func(*sim, *Container)
		exitAt float64
		want   bool
	}{
		"no signal":                         {"a", func(*sim, *Container) {}, soon, false},
		"soon after a warning":              {"a", warning, soon, true},
		"long after a warning":              {"a", warning, late, false},
		"soon after a withdrawal":           {"a", withdrawn, soon, true},
		"long after a withdrawal":           {"a", withdrawn, muchLater, true},
		"soon after an acknowledged notice": {"a", acknowledged, soon, true},
		"long after an acknowledged notice": {"a", acknowledged, late, false},
		"a Go program that saves slowly":    {"go", withdrawn, late, true},
		"a Go program that has ignored it":  {"go", withdrawn, muchLater, false},
		"after a lapse":                     {"a", func(s *sim, _ *Container) { s.at(0, s.notify(time.Minute)) }, muchLater, true},
		"a warning after a withdrawal":      {"a", func(s *sim, c *Container) { withdrawn(s, c); s.at(1, s.warn) }, muchLater, true},
		"acknowledged, and the notice stands": {
			"a", func(s *sim, c *Container) { s.at(0, s.notify(4*time.Minute), s.answers(c)) }, late, true,
		},
		"finished in spite of the signal": {
			"a", func(s *sim, c *Container) { s.at(0, s.evict(c), s.writes(c, Finished)) }, soon, false,
		},
		"interrupted with no signal of its own": {"a", func(s *sim, c *Container) { s.at(0, s.writes(c, Unfinished)) }, muchLater, true},
		"a second stage that is interrupted": {
			"a", func(s *sim, c *Container) { s.at(0, s.writes(c, Finished), s.writes(c, Unfinished)) }, soon, true,
		},
	} {
		s := newSim()
		c := s.saver(tc.id, onWarning)
		tc.play(s, c)
		s.at(tc.exitAt)
		assert.Equal(t, tc.want, s.Exit(s.now, c, true), name)
	}
}

func TestASidecarDoesNotFailAPodWhoseWorkIsFinished(t *testing.T) {
	s := newSim()
	proxy, trainer := s.saver("proxy"), s.saver("trainer", withGPUs)
	s.at(0, s.notify(time.Minute))
	s.at(5, s.writes(trainer, Finished), s.exits(trainer))
	assert.False(t, s.Exit(s.now, proxy, true))
}

func TestAFailureLongAfterAWithdrawalIsNoInterruption(t *testing.T) {
	s := newSim()
	soon, late := s.saver("soon"), s.saver("late")
	s.at(0, s.notify(time.Minute), s.withdraw)
	s.at(30)
	assert.True(t, s.Exit(s.now, soon, false))
	s.at(5000)
	assert.False(t, s.Exit(s.now, late, false))
}

func TestTheExitOfAGPUServerDoesNotCompleteItsDriver(t *testing.T) {
	s := newSim()
	driver, server := s.saver("driver"), s.saver("server", withGPUs)
	s.noHandler[server] = true
	s.at(1, s.notify(time.Minute))
	assert.True(t, s.MayBeSaving(s.now, driver))
	s.at(5, s.exits(server))
	assert.True(t, s.Exit(s.now, driver, true))
}

func TestAWorkloadThatGoesOnAfterARehearsalCanSucceed(t *testing.T) {
	s := newSim()
	c := s.saver("a")
	s.SetRehearsal(&notice.Notice{Source: "rehearsal", Raised: s.now, Deadline: s.now.Add(time.Minute)})
	s.at(60, func() { s.SetRehearsal(nil) })
	s.at(5000)
	assert.False(t, s.Exit(s.now, c, true))
}
