package nvml

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/containerd/log"

	"github.com/gpuguard/gpuguard/internal/clock"
	"github.com/gpuguard/gpuguard/internal/statefile"
	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

const (
	// pollInterval is how often Watch checks whether the driver has changed.
	pollInterval = 5 * time.Second
	// retryInterval is how long Watch waits to retry a failed scan if the driver does not change.
	retryInterval = time.Minute
)

// Scanner runs each scan in a child process and publishes the report in a file. A new
// process loads the currently installed library, does not keep a GPU open and so block a
// driver upgrade, and can be abandoned if it hangs.
type Scanner struct {
	Sources inventory.Sources
	// Roots returns the driver roots to try, in order.
	Roots func() []string
	// Command is run with a driver root as its last argument. It must print an [inventory.ScanReport] as JSON.
	Command []string
	// Timeout limits one scan, including all roots that it tries.
	Timeout time.Duration
	// Path is the file in which the report is published.
	Path string

	// mu guards running. No other lock is taken, and nothing blocks, while it is held.
	mu sync.Mutex
	// running is the scan whose process has not exited yet, or nil. No new scan starts while it is
	// set: a process that is stuck in the kernel survives SIGKILL, and more would get stuck too.
	running *scanAttempt
}

// scanAttempt is one scan, which any number of callers can wait for.
type scanAttempt struct {
	// done is closed once err is set. If the scan times out, its process may still be running.
	done chan struct{}
	err  error
}

// Watch scans whenever the driver or its GPUs change, and retries failed scans, until ctx is done.
func (s *Scanner) Watch(ctx context.Context) {
	var (
		lastFingerprint string
		retryAt         time.Time // zero unless the last scan failed
	)
	for {
		fingerprint, loaded := driverFingerprint(s.Sources, s.Roots())
		retryDue := !retryAt.IsZero() && time.Now().After(retryAt)
		needsScan := fingerprint != lastFingerprint || retryDue
		if loaded && needsScan {
			lastFingerprint = fingerprint
			retryAt = time.Time{}
			started, err := s.startOrJoin(ctx)
			if err != nil {
				retryAt = time.Now().Add(retryInterval)
			} else if !started {
				// The scan was already running and may have missed the change, so scan again at the next poll.
				lastFingerprint = ""
			}
		}
		if !clock.Sleep(ctx, pollInterval) {
			return
		}
	}
}

// Scan starts a scan, unless one is already running, and waits for its result.
func (s *Scanner) Scan(ctx context.Context) error {
	_, err := s.startOrJoin(ctx)
	return err
}

// startOrJoin is like Scan, and also reports whether this call started the scan.
// Canceling ctx stops the wait, but not the scan.
func (s *Scanner) startOrJoin(ctx context.Context) (started bool, err error) {
	s.mu.Lock()
	if s.running == nil {
		started = true
		s.running = &scanAttempt{done: make(chan struct{})}
		go s.run(context.WithoutCancel(ctx), s.running)
	}
	attempt := s.running
	s.mu.Unlock()

	select {
	case <-attempt.done:
		return started, attempt.err
	case <-ctx.Done():
		return started, ctx.Err()
	}
}

// run performs a scan, and completes the attempt when the scan finishes or times out.
func (s *Scanner) run(ctx context.Context, attempt *scanAttempt) {
	ctx, cancel := context.WithTimeout(ctx, s.Timeout)
	defer cancel()

	result := make(chan error, 1)
	go func() {
		err := s.scanAndPublish(ctx)
		s.mu.Lock()
		defer s.mu.Unlock()
		s.running = nil
		result <- err
	}()

	select {
	case attempt.err = <-result:
	case <-ctx.Done():
	}
	if ctx.Err() != nil {
		attempt.err = fmt.Errorf("%w: the scan timed out after %s", inventory.ErrNVMLUnavailable, s.Timeout)
	}
	if attempt.err != nil {
		log.G(ctx).WithError(attempt.err).Warn("cannot scan the GPUs")
	}
	close(attempt.done)
}

// scanAndPublish publishes the report of the first root whose library works with the loaded
// driver. If no root works, the previous report stays in place. That is safe, because the
// shims check the report against the host.
func (s *Scanner) scanAndPublish(ctx context.Context) error {
	var scanErrs error
	roots := s.Roots()
	for _, root := range roots {
		if _, err := FindLibrary(root); err != nil {
			continue
		}
		report, err := s.scanRoot(ctx, root)
		if err != nil {
			scanErrs = errors.Join(scanErrs, err)
			continue
		}

		if err := statefile.Save(s.Path, report); err != nil {
			return err
		}
		log.G(ctx).WithFields(log.Fields{
			"root":    root,
			"driver":  report.DriverVersion,
			"devices": len(report.GPUs),
		}).Info("scanned the GPUs")
		if len(report.Errors) > 0 {
			return errors.New(strings.Join(report.Errors, "; "))
		}
		return nil
	}
	if scanErrs != nil {
		return fmt.Errorf("%w: %w", inventory.ErrNVMLUnavailable, scanErrs)
	}
	return fmt.Errorf("no libnvidia-ml.so.1 under any of %q; set fence.driver_roots", roots)
}

// scanRoot runs the scan command for one driver root and parses its output.
func (s *Scanner) scanRoot(ctx context.Context, root string) (inventory.ScanReport, error) {
	args := append(slices.Clone(s.Command[1:]), root)
	cmd := exec.CommandContext(ctx, s.Command[0], args...)
	var stderr bytes.Buffer
	cmd.Stderr = &stderr

	// The child must not outlive the agent. The kernel sends Pdeathsig when the thread that
	// started the child exits, not the process, so keep this thread until the child is done.
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()

	output, err := cmd.Output()
	if err != nil {
		// Truncate stderr, because a crash in the library prints the stack of every thread.
		return inventory.ScanReport{}, fmt.Errorf("%w: %.500s", err, bytes.TrimSpace(stderr.Bytes()))
	}
	var report inventory.ScanReport
	err = json.Unmarshal(output, &report)
	return report, err
}
