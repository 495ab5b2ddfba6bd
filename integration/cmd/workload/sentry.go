package main

import (
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"
)

// sentry keeps trying to open every GPU, from its start until it is killed. It survives SIGTERM and SIGUSR1.
//
// It writes these lines to its trace: "allocated" once, "opened" when it first opens a GPU, "signal" for each signal,
// and "alive" after each round of attempts.
func sentry(tracePath string) error {
	signals := make(chan os.Signal, 8)
	signal.Notify(signals, syscall.SIGUSR1, syscall.SIGTERM)
	trace, err := openTrace(tracePath)
	if err != nil {
		return err
	}
	trace("allocated " + os.Getenv("TEST_ALLOCATED_GPUS"))

	// unopened holds, by minor number, the device nodes of the GPUs that have not been opened yet.
	unopened := map[int]string{}
	for minor := range gpuCount {
		path := fmt.Sprint("/dev/made-", minor)
		if err := makeCharDevice(path, gpuMajor, uint32(minor)); err != nil {
			return fmt.Errorf("mknod %s: %w", path, err)
		}
		unopened[minor] = path
	}

	tick := time.Tick(heartbeatInterval)
	for {
		for minor, path := range unopened {
			if canOpen(path) {
				trace(fmt.Sprint("opened ", minor))
				delete(unopened, minor)
			}
		}
		trace("alive")
		select {
		case received := <-signals:
			trace("signal " + received.String())
		case <-tick:
		}
	}
}
