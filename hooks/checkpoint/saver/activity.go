package saver

import (
	"fmt"
	"os"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpuguard/gpuguard/internal/clock"
)

const (
	// sampleTime is how long the use of the processor is measured. It delays the signal.
	sampleTime = 80 * time.Millisecond
	// A process is busy if it has run for 1/busyDivisor of the sample, or of its lifetime.
	busyDivisor = 4
	// minLifetime is the age from which the lifetime counts. A launcher written in Python is busy with its imports at first.
	minLifetime = time.Minute
	// statTick is the unit of the times in /proc/PID/stat.
	statTick = 10 * time.Millisecond
)

// activity is one reading of a process's use of the processor.
type activity struct {
	cpuTime  time.Duration
	runnable bool
}

// addActivity measures which of the processes that catch the signal are busy, and which wait for a child.
func (t tree) addActivity(signal syscall.Signal) {
	before := map[int]activity{}
	for i, p := range t.processes {
		if p.catches(signal) {
			before[i] = readActivity(p.PID)
		}
	}
	time.Sleep(sampleTime)
	for i, first := range before {
		p := &t.processes[i]
		second := readActivity(p.PID)
		age := clock.Uptime() - time.Duration(statField(p.PID, statStartTime))*statTick
		// A process that is throttled, or that competes for a processor, stays runnable and may get little time.
		busyNow := second.cpuTime-first.cpuTime >= sampleTime/busyDivisor || (first.runnable && second.runnable)
		p.busy = busyNow || (age >= minLifetime && second.cpuTime >= age/busyDivisor)
		p.waiting = waitsForChild(p.PID)
	}
}

func readActivity(pid int) activity {
	// This is the clock ID that clock_getcpuclockid(3) returns. The clock counts all threads, in nanoseconds.
	const cpuClockSched = 2
	var cpuTime unix.Timespec
	// The call fails only if the process has exited.
	_ = unix.ClockGettime(int32(^pid<<3|cpuClockSched), &cpuTime)
	return activity{cpuTime: time.Duration(cpuTime.Nano()), runnable: statText(pid, statState) == "R"}
}

func waitsForChild(pid int) bool {
	dir := fmt.Sprintf("/proc/%d/task/", pid)
	return slices.ContainsFunc(firstEntries(dir), func(thread string) bool {
		function, _ := os.ReadFile(dir + thread + "/wchan")
		return string(function) == "do_wait"
	})
}
