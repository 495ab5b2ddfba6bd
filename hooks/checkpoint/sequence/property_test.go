package sequence

import (
	"math/rand/v2"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

const holdLimit = 90 * second

// history is what a container has seen, recorded independently of the machine's state.
type history struct {
	// noticeSignals counts the signals for notices since a notice last ended.
	noticeSignals int
	// stopSaveSignals counts the checkpoint signals during the container's stop.
	stopSaveSignals int
	stopSignals     int
	lastSignal      time.Time
	// owesAnswer is true if the last signal for a notice or a stop has had no answer.
	owesAnswer    bool
	word          Word
	killRequested time.Time
}

// checker plays random events, and checks the rules that hold in any order of events.
type checker struct {
	*sim

	t         *testing.T
	seed      uint64
	random    *rand.Rand
	histories map[*Container]*history
}

func (k *checker) require(condition bool, rule string) {
	if !condition {
		require.Failf(k.t, rule, "seed %d: %v", k.seed, k.log)
	}
}

func (k *checker) checkAction(a Action) {
	c := a.Container
	h := k.histories[c]
	switch a.Kind {
	case SendCheckpointSignal:
		k.require(c.optedIn(), "only a container that has opted in is signalled")
		k.require(a.Notice == nil || c.Stopping() || k.now.After(c.startedAt) || !c.noticesAtStart[a.Notice.Key()],
			"a container is not signalled at its start")
		k.countSignal(a)
	case ReportNoticeEnd, ReportNoStop:
		h.noticeSignals, h.stopSaveSignals = 0, 0
	case SendStopSignal:
		k.require(!c.repeatsSignal(c.stop.Signal), "the stop signal does not repeat the checkpoint signal")
		// A shutdown can be cancelled, and its stop with it.
		if !c.stop.forShutdown {
			h.stopSignals++
		}
	case SendKill:
		k.require(!h.killRequested.IsZero(), "SIGKILL is sent only on request")
		k.require(!k.now.After(h.killRequested) || !k.now.After(c.stop.At.Add(holdLimit)), "no hold exceeds its limit")
	case ReportHold:
		k.require(c.stop.Hold > 0, "only a stop that may be held is held")
	default:
	}
	k.require(max(h.noticeSignals, h.stopSaveSignals, h.stopSignals) <= 1, "each signal is sent once")
}

func (k *checker) countSignal(a Action) {
	c := a.Container
	h := k.histories[c]
	if k.noHandler[c] {
		return
	}
	h.lastSignal = k.now
	if a.Notice != nil && a.Notice.IsWarning() {
		return
	}
	h.owesAnswer = true
	switch {
	case !c.Stopping():
		h.noticeSignals++
	case c.stop == nil || !c.stop.forShutdown:
		h.stopSaveSignals++
	}
}

func (k *checker) exit(c *Container) {
	h := k.histories[c]
	stoppedForShutdown := c.stop != nil && c.stop.forShutdown
	interrupted := k.Exit(k.now, c, true)
	switch {
	case h.word != NoWord:
		k.require(interrupted == (h.word == Unfinished), "the workload's last word decides")
	case h.lastSignal.IsZero():
		k.require(!interrupted || stoppedForShutdown, "a workload that had no signal is not interrupted")
	case !c.IsSecondary() && c.ID() != "go":
		withinTimeout := k.now.Sub(h.lastSignal) <= c.Timeout()
		k.require(interrupted || (!withinTimeout && !h.owesAnswer), "no withdrawal, lapse or warning makes an interruption a success")
	}
}

// requestStop checks that a workload with unsaved work is signalled, or is still waited for.
func (k *checker) requestStop(c *Container, request func()) func() {
	return func() {
		h := k.histories[c]
		wasStopping := c.Stopping()
		request()
		k.settle()
		if c.optedIn() && !k.noHandler[c] && !wasStopping && c.phase != Saving {
			recently := k.now.Sub(h.lastSignal) <= staleAfterSaversExit || k.now.Before(c.save.staleAt)
			k.require(recently, "a workload that has gone on is signalled at its stop")
		}
	}
}

func (k *checker) randomEvent() func() {
	c := k.containers[k.random.IntN(len(k.containers))]
	h := k.histories[c]
	word := []Word{NoWord, NoWord, NoWord, Finished, Unfinished}[k.random.IntN(5)]
	events := []func(){
		k.withdraw, k.warn, k.notify(time.Minute), k.notify(6 * time.Minute), k.shutDown(holdLimit),
		func() { k.exit(c) },
		func() { k.histories[k.saver("late")] = &history{} },
		func() {
			h.owesAnswer = false
			if word != NoWord {
				h.word = word
			}
			k.writes(c, word)()
		},
		func() {
			if h.killRequested.IsZero() {
				h.killRequested = k.now
			}
			k.kill(c)()
		},
	}
	if c.WaitsForSavers() {
		events = append(events, k.saversExit(c))
	}
	if c.stop == nil {
		for _, request := range []func(){
			k.evict(c), k.stop(c, 30*second, 0), k.stop(c, 30*second, holdLimit), k.stop(c, time.Hour, holdLimit),
		} {
			events = append(events, k.requestStop(c, request))
		}
		return events[k.random.IntN(len(events))]
	}
	events = append(events, k.stopAgain(c, syscall.SIGTERM), k.stopAgain(c, syscall.SIGQUIT))
	if !c.stop.forShutdown {
		events = append(events,
			k.assess(c, Assessment{Hold: c.stop.Hold, Awaited: k.Containers()}),
			k.assess(c, Assessment{Hold: c.stop.Hold, SignalNow: k.Containers()}))
	}
	return events[k.random.IntN(len(events))]
}

func TestAnyOrderOfEvents(t *testing.T) {
	for seed := range uint64(10_000) {
		k := &checker{sim: newSim(), t: t, seed: seed, random: rand.New(rand.NewPCG(seed, 0)), histories: map[*Container]*history{}}
		k.observe = k.checkAction
		k.saver("a", onWarning, func(o *Options) { o.HasGPUs = k.random.IntN(3) == 0 })
		k.noHandler[k.saver("b", withSIGTERM, withTimeout(10*second))] = k.random.IntN(3) == 0
		k.plain("c")
		k.saver("go")
		for _, c := range k.containers {
			k.histories[c] = &history{}
		}

		clock := 0.0
		for step := 0; step < 25 && len(k.containers) > 0; step++ {
			clock += []float64{0, 0.3, 2, 30}[k.random.IntN(4)]
			k.at(clock)
			k.at(clock, k.randomEvent())
		}

		k.at(clock + holdLimit.Seconds())
		if k.stopsForShutdown(k.now) {
			stoppedByKubelet := func(c *Container) bool { return c.stop != nil && !c.stop.forShutdown }
			k.require(slices.ContainsFunc(k.containers, stoppedByKubelet), "a shutdown is not delayed past its deadline")
		}
		k.at(clock + 10_000)
		k.require(k.Wake().IsZero() && !k.AnySaving(), "the machine comes to rest")
		for _, c := range k.containers {
			if c.stop != nil {
				k.require(c.stop.killRequested == c.stop.killed, "no SIGKILL is lost")
				k.require(c.stop.killed || !c.stop.forwardedAt.IsZero(), "no stop signal is lost")
			}
		}
	}
}
