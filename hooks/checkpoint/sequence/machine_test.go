package sequence

import (
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/gpuguard/gpuguard/hooks/notice"
)

func TestSequences(t *testing.T) {
	for name, tc := range map[string]struct {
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
			s.noHandler[a] = true
			s.at(0, s.evict(a))
			s.at(2, s.kill(a))
		}, []string{"0 signal a", "0 stop a", "2 kill a"}},
		"the stop signal follows the save": {func(s *sim) {
			a := s.saver("a")
			s.at(0, s.stop(a, 120*second, 0))
			s.at(12, s.answers(a))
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
			a := s.saver("a", withTimeout(20*second))
			s.at(0, s.evict(a))
			s.at(2, s.kill(a))
		}, []string{"0 signal a", "2 hold a", "20 timeout a", "20 stop a", "22 kill a"}},
		"a workload gets a timeout that is longer than its pod's grace": {func(s *sim) {
			a := s.saver("a", withTimeout(60*second))
			a.options.PodGrace = 30 * second
			s.at(0, s.evict(a))
			s.at(2, s.kill(a))
		}, []string{"0 signal a", "2 hold a", "60 timeout a", "60 stop a", "62 kill a"}},
		"the agent's word revokes a hold": {func(s *sim) {
			a := s.saver("a")
			s.at(0, s.stopUnassessed(a, 2*second, 90*second))
			s.at(0.5, s.assess(a, Assessment{}))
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
			s.at(12, s.saversExit(a))
		}, []string{"0 signal a", "2 hold a", "12 stop a", "90 kill a"}},
		"a full disk ends a hold": {func(s *sim) {
			a := s.saver("a")
			s.at(0, s.evict(a))
			s.at(2, s.kill(a))
			s.at(5, func() { s.LimitHold(0) })
		}, []string{"0 signal a", "2 hold a", "5 timeout a", "5 stop a", "5 kill a"}},
		"the others wait, and get what remains if they can use it": {func(s *sim) {
			uploader, idle, a := s.plain("uploader"), s.plain("idle"), s.saver("a")
			s.noHandler[idle] = true
			s.at(0, s.evict(uploader), s.evict(idle), s.evict(a))
			s.at(2, s.kill(uploader), s.kill(idle), s.kill(a))
			s.at(12, s.exits(a))
		}, []string{
			"0 signal a", "2 hold uploader", "2 hold idle", "2 hold a",
			"12 stop uploader", "12 stop idle", "14 kill idle", "90 kill uploader",
		}},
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
			a := s.saver("a", withSIGTERM)
			s.at(0, s.stop(a, 30*second, 0))
			s.at(5, s.answers(a))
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
			s.at(20, s.answers(a))
		}, []string{"0 signal a", "5 tell a", "20 stop a"}},
		"a workload that has not opted in hears of a notice, and of its end": {func(s *sim) {
			s.plain("a")
			s.at(0, s.notify(time.Hour))
		}, []string{"3300 tell a", "3720 notice-end a"}},
		"the others wait for a saver's preStop hook": {func(s *sim) {
			uploader, a := s.plain("uploader"), s.saver("a")
			s.at(0, s.stopAwaiting(uploader, 120*second, 0, a))
			s.at(10, s.stop(a, 110*second, 0))
			s.at(15, s.exits(a))
		}, []string{"10 signal a", "15 stop uploader"}},
		"a Go sidecar is waited for only as long as the true saver": {func(s *sim) {
			sidecar, a := s.saver("go"), s.saver("a")
			s.at(0, s.evict(sidecar), s.evict(a))
			s.at(2, s.kill(sidecar), s.kill(a))
			s.at(30, s.exits(a))
		}, []string{"0 signal go", "0 signal a", "2 hold go", "2 hold a", "30 stop go", "90 kill go"}},
		"a Go sidecar is not waited for if its stop comes after the true saver's exit": {func(s *sim) {
			sidecar, a := s.saver("go"), s.saver("a")
			s.at(0, s.stop(a, 120*second, 0))
			s.at(30, s.exits(a), s.stop(sidecar, 90*second, 0))
		}, []string{"0 signal a", "30 signal go", "30 stop go"}},
		"a Go sidecar is not waited for after a workload that has simply finished": {func(s *sim) {
			sidecar, a := s.saver("go"), s.saver("a")
			s.at(30, s.exits(a), s.stop(sidecar, 120*second, 0))
		}, []string{"30 signal go", "30 stop go"}},
		"a workload that has saved waits for no sidecar's hook": {func(s *sim) {
			a, hooked := s.saver("a"), s.saver("hooked")
			s.at(0, s.stopAwaiting(a, 120*second, 0, hooked))
			s.at(5, s.answers(a))
		}, []string{"0 signal a", "5 stop a"}},
		"a stop that never follows costs no container its signal": {func(s *sim) {
			probed, a := s.plain("probed"), s.saver("a")
			s.at(0, s.stopAwaiting(probed, 30*second, 90*second, a))
			s.at(30, s.kill(probed))
		}, []string{"25 stop probed", "30 kill probed"}},
		"a launcher gets its SIGTERM once that is no repeat": {func(s *sim) {
			a := s.saver("a", withSIGTERM)
			s.at(0, s.stop(a, 30*second, 0))
			s.at(5, s.answers(a))
			s.at(6, s.saversExit(a))
		}, []string{"0 signal a", "6 stop a"}},
		"a helper's exit does not end a Go workload's save": {func(s *sim) {
			trainer, helper := s.saver("go"), s.saver("helper")
			s.noHandler[helper] = true
			s.at(0, s.notify(time.Minute))
			s.at(5, s.exits(helper), s.stop(trainer, 120*second, 0))
		}, []string{"0 signal go", "0 signal helper", "60 signal go", "60 stop go"}},
		"an event that is put off signals again": {func(s *sim) {
			a := s.saver("a")
			s.at(0, s.notify(time.Minute), s.answers(a))
			s.at(10, func() { s.node.Notices[0].Deadline = epoch.Add(time.Hour) })
			s.at(3301, s.exits(a))
		}, []string{"0 signal a", "10 notice-end a", "3300 signal a"}},
		"kubelet's own stop signal in a shutdown comes once": {func(s *sim) {
			a := s.saver("a", withSIGTERM)
			s.at(0, s.shutDown(90*second), s.answers(a))
			s.at(1, s.stopAgain(a, syscall.SIGQUIT), s.saversExit(a))
		}, []string{"0 signal a", "0 shutdown a", "1 again a", "2 release"}},
		"a Go workload by itself is waited for": {func(s *sim) {
			s.at(0, s.stop(s.saver("go"), 120*second, 0))
		}, []string{"0 signal go", "115 timeout go", "115 stop go"}},
		"the wait for a preStop hook ends within the grace": {func(s *sim) {
			uploader, a := s.plain("uploader"), s.saver("a")
			s.at(0, s.stopAwaiting(uploader, 120*second, 0, a))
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
			s.at(5, s.answers(a))
			s.at(8, s.exits(a))
		}, []string{"0 signal a", "1 tell a", "1 shutdown a", "5 stop a", "7 release"}},
		"a workload that ignores it delays a shutdown only until its deadline": {func(s *sim) {
			s.saver("a")
			s.at(0, s.shutDown(90*second))
		}, []string{"0 signal a", "0 shutdown a", "85 timeout a", "85 stop a", "87 release", "210 notice-end a"}},
		"a shutdown that is called off leaves the next stop whole": {func(s *sim) {
			a := s.saver("a")
			s.at(0, s.shutDown(90*second))
			s.at(5, s.withdraw)
			s.at(9, s.stop(a, 120*second, 0), s.answers(a))
		}, []string{"0 signal a", "0 shutdown a", "5 notice-end a", "5 release", "9 signal a", "9 stop a"}},
		"a stop after a withdrawn notice signals again": {func(s *sim) {
			a := s.saver("a")
			s.at(0, s.notify(time.Minute))
			s.at(5, s.withdraw)
			s.at(9, s.stop(a, 120*second, 0), s.answers(a))
		}, []string{"0 signal a", "5 notice-end a", "9 signal a", "9 stop a"}},
		"a far notice is scheduled against, and lapses": {func(s *sim) {
			s.saver("a")
			s.at(0, s.notify(time.Hour))
		}, []string{"3300 signal a", "3420 timeout a", "3720 notice-end a"}},
		"a workload that starts under a warning or an early notice is signalled when that is imminent": {func(s *sim) {
			s.node.Notices = []notice.Notice{
				{Source: "disk", Raised: s.now},
				{Source: "far", Raised: s.now, Deadline: s.now.Add(10 * time.Minute)},
			}
			s.saver("a", onWarning, withTimeout(time.Hour))
		}, []string{"300 signal a", "600 timeout a", "720 notice-end a"}},
		"a stop signals again after a warning": {func(s *sim) {
			a := s.saver("a", onWarning)
			s.at(0, s.warn)
			s.at(9, s.stop(a, 120*second, 0), s.answers(a))
		}, []string{"0 signal a", "9 signal a", "9 stop a"}},
		"a workload that saved at a notice and went on is signalled again": {func(s *sim) {
			a := s.saver("a", withSIGTERM)
			s.at(0, s.notify(4*time.Minute), s.answers(a))
			s.at(12, s.stop(a, 30*second, 0))
			s.at(13, s.exits(a))
		}, []string{"0 signal a", "12 signal a"}},
		"a stop that follows the save at once brings no second signal": {func(s *sim) {
			a := s.saver("a")
			s.at(0, s.notify(4*time.Minute))
			s.at(20, s.answers(a))
			s.at(20.5, s.stop(a, 30*second, 0))
		}, []string{"0 signal a", "20.5 stop a"}},
		"a workload that never answered is signalled again while that is still of use": {func(s *sim) {
			a := s.saver("a", withSIGTERM)
			s.at(0, s.notify(4*time.Minute))
			s.at(12, s.stop(a, 30*second, 0))
			s.at(26, s.exits(a))
		}, []string{"0 signal a", "25 signal a"}},
		"a workload that saves only on notices still gets its SIGTERM": {func(s *sim) {
			a := s.saver("a", withSIGTERM, func(o *Options) { o.Policy.OnStop = false })
			s.at(0, s.notify(4*time.Minute), s.answers(a))
			s.at(12, s.stop(a, 30*second, 0))
		}, []string{"0 signal a", "12 stop a"}},
		"a second signal that reaches no process does not end the save": {func(s *sim) {
			a := s.saver("a", withSIGTERM)
			s.at(0, s.notify(4*time.Minute))
			s.noHandler[a] = true
			s.at(30, s.stop(a, 30*second, 0))
		}, []string{"0 signal a", "30 signal a", "55 timeout a"}},
		"a stop does not end the save of a workload that saves only on notices": {func(s *sim) {
			a := s.saver("a", func(o *Options) { o.Policy.OnStop = false })
			s.at(0, s.notify(4*time.Minute))
			s.at(30, s.stop(a, 30*second, 0))
		}, []string{"0 signal a", "55 timeout a", "55 stop a"}},
		"a shutdown signals a workload that went on after an earlier notice": {func(s *sim) {
			a := s.saver("a")
			s.at(0, s.notify(4*time.Minute), s.answers(a))
			s.at(200, s.shutDown(90*second))
			s.at(205, s.exits(a))
		}, []string{"0 signal a", "200 tell a", "200 shutdown a", "200 signal a", "205 release"}},
		"a container that starts under a notice is signalled just in time, and its restart is not": {func(s *sim) {
			s.at(0, s.notify(4*time.Minute))
			s.at(1)
			a := s.saver("a")
			s.at(120, s.exits(a))
			s.saver("restart")
		}, []string{"1 tell a", "118 signal a", "120 tell restart", "360 notice-end restart"}},
		"a container that starts during a shutdown is not stopped": {func(s *sim) {
			s.at(0, s.shutDown(90*second))
			s.saver("a")
		}, []string{"0 tell a", "210 notice-end a"}},
		"a native sidecar saves before the runner gets its stop signal": {func(s *sim) {
			runner, docker := s.plain("runner"), s.saver("docker")
			s.at(0, s.stopUnassessed(runner, 2*second, 0))
			s.at(0.8, s.assess(runner, Assessment{Hold: 90 * second, SignalNow: []*Container{docker}}))
			s.at(2, s.kill(runner))
			s.at(6, s.saversExit(docker))
			s.at(7, s.exits(runner), s.evict(docker))
			s.at(8, s.exits(docker))
		}, []string{"0.8 signal docker", "2 hold runner", "6 stop runner", "7 stop docker"}},
		"a container whose stop did not come is signalled at its next stop": {func(s *sim) {
			b, a := s.plain("b"), s.saver("a")
			s.at(0, s.stopUnassessed(b, 30*second, 0), s.assess(b, Assessment{SignalNow: []*Container{a}}), s.answers(a), s.exits(b))
			s.at(100, s.stop(a, 30*second, 0), s.exits(a))
		}, []string{"0 signal a", "0 stop b", "10 no-stop a", "100 signal a"}},
		"an agent that does not answer costs no container its stop signal": {func(s *sim) {
			b := s.plain("b")
			s.saver("a")
			s.at(0, s.stopUnassessed(b, 2*second, 0))
		}, []string{"1.6 stop b"}},
		"the stop waits only for the container with GPUs": {func(s *sim) {
			proxy, a, uploader := s.saver("proxy"), s.saver("a", withGPUs), s.plain("uploader")
			s.at(0, s.stop(proxy, 30*second, 0), s.stop(a, 30*second, 0), s.stop(uploader, 30*second, 0))
			s.at(3, s.exits(a))
		}, []string{"0 signal proxy", "0 signal a", "3 stop proxy", "3 stop uploader"}},
		"checkpoint-containers makes the stop wait for a container without GPUs": {func(s *sim) {
			b := s.saver("b", func(o *Options) { o.Policy.Containers = []string{"a", "b"} })
			a := s.saver("a", withGPUs)
			s.at(0, s.stop(b, 30*second, 0), s.stop(a, 30*second, 0), s.exits(a))
			s.at(9, s.answers(b))
		}, []string{"0 signal b", "0 signal a", "9 stop b"}},
		"an init container with GPUs does not make the next container secondary": {func(s *sim) {
			s.at(0, s.exits(s.saver("init", withGPUs)))
			a := s.saver("a")
			s.at(20, s.stop(a, 30*second, 0))
			s.at(29, s.answers(a))
		}, []string{"20 signal a", "29 stop a"}},
		"no stop waits in audit mode": {func(s *sim) {
			s.node.Enforcing = false
			s.saver("a")
			s.at(0, s.stop(s.plain("b"), 30*second, 0))
		}, []string{"0 stop b"}},
		"a rehearsal signals a workload that acts only on stops": {func(s *sim) {
			a := s.saver("a", func(o *Options) { o.Policy.OnNotice = false })
			s.SetRehearsal(&notice.Notice{Source: "rehearsal", Raised: s.now, Deadline: s.now.Add(time.Hour)})
			s.at(5, s.answers(a), func() { s.SetRehearsal(nil) })
		}, []string{"0 signal a", "5 notice-end a"}},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSim()
			tc.play(s)
			s.at(10_000)
			assert.Equal(t, tc.want, s.log)
			assert.Zero(t, s.Wake(), "an idle machine needs no timer")
		})
	}
}
