package checkpoint

import (
	"math/rand/v2"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/hooks/notice"
	"github.com/gpuguard/gpuguard/internal/config"
)

func TestSequences(t *testing.T) {
	const second = time.Second
	for name, c := range map[string]struct {
		play func(*sim)
		want []string
	}{
		"a plain container stops as on stock": {func(s *sim) {
			a := s.plain("a")
			s.at(0, s.evict(a))
			s.at(2, s.kill(a))
		}, []string{"0 stop a", "2 kill a"}},
		"no catcher, no wait": {func(s *sim) {
			a := s.saver("a")
			s.deaf[a] = true
			s.at(0, s.evict(a))
			s.at(2, s.kill(a))
		}, []string{"0 signal a", "0 stop a", "2 kill a"}},
		"the stop signal follows the save": {func(s *sim) {
			a := s.saver("a")
			s.at(0, s.stop(a, 120*second, 0))
			s.at(12, s.says(a))
		}, []string{"0 signal a", "12 stop a"}},
		"the stop signal keeps a share of the grace": {func(s *sim) {
			a := s.saver("a")
			s.at(0, s.stop(a, 120*second, 0))
			s.at(120, s.kill(a))
		}, []string{"0 signal a", "115 timeout a", "115 stop a", "120 kill a"}},
		"a forced deletion is not held": {func(s *sim) {
			a := s.saver("a")
			s.at(0, s.stop(a, 2*second, 0))
			s.at(2, s.kill(a))
		}, []string{"0 signal a", "1.6 timeout a", "1.6 stop a", "2 kill a"}},
		"an eviction is held up to the cap, which no repeat renews": {func(s *sim) {
			a := s.saver("a")
			s.at(0, s.evict(a))
			s.at(2, s.kill(a))
			s.at(60, s.kill(a))
		}, []string{"0 signal a", "2 hold a", "88 timeout a", "88 stop a", "90 kill a"}},
		"a hold ends with the time that the workload asked for": {func(s *sim) {
			a := s.saver("a", func(p *config.CheckpointPolicy) { p.Timeout = 20 * second })
			s.at(0, s.evict(a))
			s.at(2, s.kill(a))
		}, []string{"0 signal a", "2 hold a", "20 timeout a", "20 stop a", "22 kill a"}},
		"a workload gets a timeout that is longer than its pod's grace": {func(s *sim) {
			a := s.saver("a", func(p *config.CheckpointPolicy) { p.Timeout = 60 * second })
			a.podGrace = 30 * second
			s.at(0, s.evict(a))
			s.at(2, s.kill(a))
		}, []string{"0 signal a", "2 hold a", "60 timeout a", "60 stop a", "62 kill a"}},
		"the agent's word revokes a hold": {func(s *sim) {
			a := s.saver("a")
			s.at(0, s.evict(a), func() { a.stop.assessed = false })
			s.at(0.5, func() { s.assess(a, 0) })
			s.at(2, s.kill(a))
		}, []string{"0 signal a", "1.6 timeout a", "1.6 stop a", "2 kill a"}},
		"a grace that was overestimated does not lengthen a hold": {func(s *sim) {
			a := s.saver("a")
			s.at(0, s.stop(a, 782*second, 90*second))
			s.at(2, s.kill(a))
		}, []string{"0 signal a", "2 hold a", "88 timeout a", "88 stop a", "90 kill a"}},
		"an earlier stop does not use up the hold": {func(s *sim) {
			a, probed := s.saver("a"), s.plain("probed")
			s.at(0, s.stop(probed, 120*second, 0))
			s.at(120, s.exits(probed))
			s.at(122, s.evict(a))
			s.at(124, s.kill(a))
			s.at(134, s.exits(a))
		}, []string{"0.5 stop probed", "122 signal a", "124 hold a"}},
		"a container that outlives its savers is stopped, and gets what remains": {func(s *sim) {
			a := s.saver("a")
			s.at(0, s.evict(a))
			s.at(2, s.kill(a))
			s.at(12, func() { s.saversExited(a) })
		}, []string{"0 signal a", "2 hold a", "12 stop a", "90 kill a"}},
		"a full disk ends a hold": {func(s *sim) {
			a := s.saver("a")
			s.at(0, s.evict(a))
			s.at(2, s.kill(a))
			s.at(5, func() { s.limitHold(0) })
		}, []string{"0 signal a", "2 hold a", "5 timeout a", "5 stop a", "5 kill a"}},
		"the others wait, and get what remains if they can use it": {func(s *sim) {
			uploader, idle, a := s.plain("uploader"), s.plain("idle"), s.saver("a")
			s.deaf[idle] = true
			s.at(0, s.evict(uploader), s.evict(idle), s.evict(a))
			s.at(2, s.kill(uploader), s.kill(idle), s.kill(a))
			s.at(12, s.exits(a))
		}, []string{"0 signal a", "2 hold uploader", "2 hold idle", "2 hold a", "12 stop uploader", "12 stop idle", "14 kill idle", "90 kill uploader"}},
		"a sidecar that is stopped later shares the pod's deadline": {func(s *sim) {
			a, sidecar := s.saver("a"), s.plain("sidecar")
			s.at(0, s.evict(a))
			s.at(1, s.exits(a), s.evict(sidecar))
			s.at(3, s.kill(sidecar))
		}, []string{"0 signal a", "1 stop sidecar", "3 hold sidecar", "90 kill sidecar"}},
		"one container's restart waits only a moment for the others": {func(s *sim) {
			s.saver("a")
			s.at(0, s.stop(s.plain("b"), 30*second, 0))
		}, []string{"0.5 stop b"}},
		"SIGTERM as the checkpoint signal comes once": {func(s *sim) {
			a := s.saver("a", func(p *config.CheckpointPolicy) { p.Signal = syscall.SIGTERM })
			s.at(0, s.stop(a, 30*second, 0))
			s.at(5, s.says(a))
		}, []string{"0 signal a"}},
		"a kill with no stop before it is not held": {func(s *sim) {
			a := s.saver("a")
			s.at(0, s.notify(time.Minute))
			s.at(1, s.kill(a))
		}, []string{"0 signal a", "1 timeout a", "1 kill a"}},
		"a stop joins the save of a notice": {func(s *sim) {
			a := s.saver("a")
			s.at(0, s.notify(time.Minute))
			s.at(5, s.notify(time.Minute), s.stop(a, 120*second, 0))
			s.at(20, s.says(a))
		}, []string{"0 signal a", "5 tell a", "20 stop a"}},
		"a workload that has not opted in hears of a notice, and of its end": {func(s *sim) {
			s.plain("a")
			s.at(0, s.notify(time.Hour))
		}, []string{"3300 tell a", "3720 rearm a"}},
		"the others wait for a saver's preStop hook": {func(s *sim) {
			uploader, a := s.plain("uploader"), s.saver("a")
			s.at(0, func() { s.stop(uploader, 120*second, 0)(); s.assess(uploader, 0, a) })
			s.at(10, s.stop(a, 110*second, 0))
			s.at(15, s.exits(a))
		}, []string{"10 signal a", "15 stop uploader"}},
		"a Go sidecar is waited for only as long as the true saver": {func(s *sim) {
			sidecar, a := s.saver("go"), s.saver("a")
			s.at(0, s.evict(sidecar), s.evict(a))
			s.at(2, s.kill(sidecar), s.kill(a))
			s.at(30, s.exits(a))
		}, []string{"0 signal go", "0 signal a", "2 hold go", "2 hold a", "30 stop go", "90 kill go"}},
		"also when its stop comes after that one's exit": {func(s *sim) {
			sidecar, a := s.saver("go"), s.saver("a")
			s.at(0, s.stop(a, 120*second, 0))
			s.at(30, s.exits(a), s.stop(sidecar, 90*second, 0))
		}, []string{"0 signal a", "30 signal go", "30 stop go"}},
		"or after a workload that has simply finished": {func(s *sim) {
			sidecar, a := s.saver("go"), s.saver("a")
			s.at(30, s.exits(a), s.stop(sidecar, 120*second, 0))
		}, []string{"30 signal go", "30 stop go"}},
		"a workload that has saved waits for no sidecar's hook": {func(s *sim) {
			a, hooked := s.saver("a"), s.saver("hooked")
			s.at(0, func() { s.stop(a, 120*second, 0)(); s.assess(a, 0, hooked) })
			s.at(5, s.says(a))
		}, []string{"0 signal a", "5 stop a"}},
		"a stop that never follows costs no container its signal": {func(s *sim) {
			probed, a := s.plain("probed"), s.saver("a")
			s.at(0, func() { s.stop(probed, 30*second, 90*second)(); s.assess(probed, 90*second, a) })
			s.at(30, s.kill(probed))
		}, []string{"25 stop probed", "30 kill probed"}},
		"a launcher gets its SIGTERM once that is no repeat": {func(s *sim) {
			a := s.saver("a", func(p *config.CheckpointPolicy) { p.Signal = syscall.SIGTERM })
			s.at(0, s.stop(a, 30*second, 0))
			s.at(5, s.says(a))
			s.at(6, func() { s.saversExited(a) })
		}, []string{"0 signal a", "6 stop a"}},
		"a helper's exit does not end a Go workload's save": {func(s *sim) {
			trainer, helper := s.saver("go"), s.saver("helper")
			s.deaf[helper] = true
			s.at(0, s.notify(time.Minute))
			s.at(5, s.exits(helper), s.stop(trainer, 120*second, 0))
		}, []string{"0 signal go", "0 signal helper", "60 timeout go", "60 stop go"}},
		"an event that is put off signals again": {func(s *sim) {
			a := s.saver("a")
			s.at(0, s.notify(time.Minute), s.says(a))
			s.at(10, func() { s.notices[0].Deadline = epoch.Add(time.Hour) })
			s.at(3301, s.exits(a))
		}, []string{"0 signal a", "10 rearm a", "3300 signal a"}},
		"kubelet's own stop signal in a shutdown comes once": {func(s *sim) {
			a := s.saver("a", func(p *config.CheckpointPolicy) { p.Signal = syscall.SIGTERM })
			s.at(0, s.shutDown(90*second), s.says(a))
			s.at(1, s.stopAgain(a, syscall.SIGQUIT), func() { s.saversExited(a) })
		}, []string{"0 signal a", "0 shutdown a", "1 again a", "2 release"}},
		"a Go workload by itself is waited for": {func(s *sim) {
			s.at(0, s.stop(s.saver("go"), 120*second, 0))
		}, []string{"0 signal go", "115 timeout go", "115 stop go"}},
		"the wait for a preStop hook ends within the grace": {func(s *sim) {
			uploader, a := s.plain("uploader"), s.saver("a")
			s.at(0, func() { s.stop(uploader, 120*second, 0)(); s.assess(uploader, 0, a) })
		}, []string{"115 stop uploader"}},
		"a shutdown waits for the save, and then for the upload": {func(s *sim) {
			uploader, a := s.plain("uploader"), s.saver("a")
			s.at(0, s.shutDown(time.Hour))
			s.at(12, s.exits(a))
			s.at(13, s.stopAgain(uploader, syscall.SIGTERM))
			s.at(20, s.exits(uploader))
		}, []string{"0 signal a", "0 tell uploader", "0 shutdown uploader", "0 shutdown a", "12 stop uploader", "20 release"}},
		"a shutdown after a cloud's notice brings no second signal": {func(s *sim) {
			a := s.saver("a")
			s.at(0, s.notify(30*second))
			s.at(1, s.shutDown(90*second))
			s.at(5, s.says(a))
			s.at(8, s.exits(a))
		}, []string{"0 signal a", "1 tell a", "1 shutdown a", "5 stop a", "7 release"}},
		"a workload that ignores it delays a shutdown only until its deadline": {func(s *sim) {
			s.saver("a")
			s.at(0, s.shutDown(90*second))
		}, []string{"0 signal a", "0 shutdown a", "85 timeout a", "85 stop a", "87 release", "210 rearm a"}},
		"a shutdown that is called off leaves the next stop whole": {func(s *sim) {
			a := s.saver("a")
			s.at(0, s.shutDown(90*second))
			s.at(5, s.withdraw)
			s.at(9, s.stop(a, 120*second, 0), s.says(a))
		}, []string{"0 signal a", "0 shutdown a", "5 rearm a", "5 release", "9 signal a", "9 stop a"}},
		"a withdrawn notice re-arms": {func(s *sim) {
			a := s.saver("a")
			s.at(0, s.notify(time.Minute))
			s.at(5, s.withdraw)
			s.at(9, s.stop(a, 120*second, 0), s.says(a))
		}, []string{"0 signal a", "5 rearm a", "9 signal a", "9 stop a"}},
		"a far notice is scheduled against, and lapses": {func(s *sim) {
			s.saver("a")
			s.at(0, s.notify(time.Hour))
		}, []string{"3300 signal a", "3420 timeout a", "3720 rearm a"}},
		"a workload that starts under a warning or an early notice is signalled when that is imminent": {func(s *sim) {
			s.notices = []notice.Notice{{Source: "disk", Raised: s.now}, {Source: "far", Raised: s.now, Deadline: s.now.Add(10 * time.Minute)}}
			s.skipExistingNotices(s.now, s.saver("a", func(p *config.CheckpointPolicy) { p.OnWarning, p.Timeout = true, time.Hour }))
		}, []string{"300 signal a", "600 timeout a", "720 rearm a"}},
		"a stop signals again after a warning": {func(s *sim) {
			a := s.saver("a", func(p *config.CheckpointPolicy) { p.OnWarning = true })
			s.at(0, s.warn)
			s.at(9, s.stop(a, 120*second, 0), s.says(a))
		}, []string{"0 signal a", "9 signal a", "9 stop a"}},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSim()
			c.play(s)
			s.at(10_000)
			assert.Equal(t, c.want, s.log)
			assert.Zero(t, s.wake, "an idle machine sets no timer")
		})
	}
}

// TestAnyOrderOfEvents checks the promises that hold whatever happens: one
// signal, no SIGKILL unasked, none held past the cap, and none lost.
func TestAnyOrderOfEvents(t *testing.T) {
	const limit = 90 * time.Second
	for seed := range uint64(10_000) {
		random := rand.New(rand.NewPCG(seed, 0))
		s := newSim()
		containers := []*containerState{s.saver("a"), s.saver("b", func(p *config.CheckpointPolicy) { p.Timeout, p.Signal = 10*time.Second, syscall.SIGTERM }), s.plain("c"), s.saver("go")}
		s.deaf[containers[1]] = random.IntN(3) == 0
		signals, stops, askedAt := map[*containerState]int{}, map[*containerState]int{}, map[*containerState]time.Time{}
		s.observe = func(a action) {
			switch j := a.container; a.kind {
			case actSignal:
				if !s.deaf[j] {
					signals[j]++
				}
			case actRearm:
				signals[j] = 0
			case actForward:
				require.False(t, j.repeatsSignal(j.stop.signal), "seed %d: %v", seed, s.log)
				// A shutdown can be called off, and its stop with it.
				if !j.stop.forShutdown {
					stops[j]++
				}
			case actKill:
				require.Contains(t, askedAt, j, "seed %d: %v", seed, s.log)
				latest := slices.MaxFunc([]time.Time{askedAt[j], j.stop.at.Add(limit)}, time.Time.Compare)
				require.False(t, s.now.After(latest), "seed %d: %v", seed, s.log)
			default:
			}
			require.LessOrEqual(t, max(signals[a.container], stops[a.container]), 1, "seed %d: %v", seed, s.log)
		}
		clock := 0.0
		for range 25 {
			clock += []float64{0, 0.3, 2, 30}[random.IntN(4)]
			s.at(clock)
			if len(s.containers) == 0 {
				break
			}
			j := s.containers[random.IntN(len(s.containers))]
			events := []func(){s.says(j), s.exits(j), s.withdraw, s.warn, s.notify(time.Minute), s.notify(6 * time.Minute), s.shutDown(limit), func() {
				if _, asked := askedAt[j]; !asked {
					askedAt[j] = s.now
				}
				s.kill(j)()
			}}
			if j.waitsForSavers() {
				events = append(events, func() { s.saversExited(j) })
			}
			if j.stop != nil {
				events = append(events, s.stopAgain(j, syscall.SIGTERM), s.stopAgain(j, syscall.SIGQUIT), func() { s.assess(j, j.stop.hold, s.containers...) })
			} else {
				events = append(events, s.evict(j), s.stop(j, 30*time.Second, 0), s.stop(j, 30*time.Second, limit), s.stop(j, time.Hour, limit))
			}
			s.at(clock, events[random.IntN(len(events))])
		}
		s.at(clock + limit.Seconds())
		if n := s.shutdown(s.now); s.delaysShutdown {
			require.True(t, slices.ContainsFunc(s.containers, func(j *containerState) bool { return !j.stop.forShutdown }), "seed %d: past %v: %v", seed, n, s.log)
		}
		s.at(clock + 10_000)
		require.Zero(t, s.wake, "seed %d: %v", seed, s.log)
		for _, j := range s.containers {
			if j.stop != nil {
				require.Equal(t, j.stop.killAsked, j.stop.killed, "seed %d: %v", seed, s.log)
				require.True(t, j.stop.killed || !j.stop.forwardedAt.IsZero(), "seed %d: %v", seed, s.log)
			}
		}
	}
}
