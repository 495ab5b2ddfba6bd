package node

import (
	"context"
	"fmt"
	"time"
)

// Timeout returns how long any step may take on a busy machine. It only limits how long a failing test runs, and is
// not a performance target. It is longer in the virtual machine, whose emulated CPU is slow.
func Timeout() time.Duration {
	if inVM() {
		return 10 * time.Minute
	}
	return 2 * time.Minute
}

func pollInterval() time.Duration {
	if inVM() {
		return time.Second
	}
	return 150 * time.Millisecond
}

// Eventually calls check until it returns nil. If the timeout expires or ctx is done first, it returns the last error
// from check, prefixed with "gave up waiting for <what>".
func Eventually(ctx context.Context, timeout time.Duration, what string, check func() error) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	for {
		err := check()
		if err == nil {
			return nil
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("gave up waiting for %s: %w", what, err)
		case <-time.After(pollInterval()):
		}
	}
}
