package node

import (
	"context"
	"fmt"
	"syscall"

	"github.com/prometheus/procfs"
)

// Freeze stops a process with SIGSTOP, and returns when all of its threads have stopped.
//
// kill(2) only queues the signal. Until the kernel schedules the thread that receives it, the
// other threads keep running. On a busy machine they can still accept a connection or answer a call.
func Freeze(ctx context.Context, pid int) error {
	if err := syscall.Kill(pid, syscall.SIGSTOP); err != nil {
		return fmt.Errorf("send SIGSTOP to process %d: %w", pid, err)
	}
	return Eventually(ctx, Timeout(), "the process to stop", func() error { return checkStopped(pid) })
}

func checkStopped(pid int) error {
	threads, err := procfs.AllThreads(pid)
	if err != nil {
		return err
	}
	for _, thread := range threads {
		stat, err := thread.Stat()
		if err != nil {
			return err
		}
		if stat.State != "T" {
			return fmt.Errorf("thread %d of process %d is in state %s", thread.PID, pid, stat.State)
		}
	}
	return nil
}
