package main

import (
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// sentry tries every GPU from its first moment to its last, which only SIGKILL
// brings. Its trace has "allocated", "opened" for each GPU, "signal" and "alive".
func sentry(tracePath string) error {
	signals := make(chan os.Signal, 8)
	signal.Notify(signals, syscall.SIGUSR1, syscall.SIGTERM)
	trace, err := openTrace(tracePath)
	if err != nil {
		return err
	}
	trace("allocated " + os.Getenv("TEST_ALLOCATED_GPUS"))
	unopened := map[int]string{}
	for minor := range gpuCount {
		unopened[minor] = fmt.Sprint("/dev/made-", minor)
		if err := unix.Mknod(unopened[minor], unix.S_IFCHR|0o600, int(unix.Mkdev(gpuMajor, uint32(minor)))); err != nil {
			return fmt.Errorf("mknod %s: %w", unopened[minor], err)
		}
	}
	for tick := time.Tick(50 * time.Millisecond); ; {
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
