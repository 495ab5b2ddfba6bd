package nvml

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os/exec"
	"runtime"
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
	pollPeriod = 5 * time.Second
	// retryPeriod is for a scan that failed on a driver that has not changed since.
	retryPeriod = time.Minute
)

// Scanner runs each scan in a process of its own. That loads the library of the
// day, holds no GPU open against a driver upgrade, and can be left behind if it hangs.
type Scanner struct {
	Sources inventory.Sources
	Roots   func() []string
	// Command, with a driver root added, prints a [scan.ScanReport] as JSON.
	Command []string
	Timeout time.Duration
	// Path is the file to publish.
	Path string

	mu sync.Mutex
	// running is the scan whose process has yet to end. One that is stuck in the
	// kernel outlives SIGKILL, and more would only join it.
	running *attempt
}

type attempt struct {
	// settled is closed once err is set, which for a hung scan is before its end.
	settled chan struct{}
	err     error
}

// Watch scans whenever the driver or its GPUs have changed, until ctx ends.
func (s *Scanner) Watch(ctx context.Context) {
	var (
		scanned string
		retryAt time.Time
	)
	for {
		state, loaded := driverState(s.Sources, s.Roots())
		if loaded && (state != scanned || !retryAt.IsZero() && time.Now().After(retryAt)) {
			scanned, retryAt = state, time.Time{}
			fresh, err := s.join(ctx)
			if err != nil {
				retryAt = time.Now().Add(retryPeriod)
			} else if !fresh {
				// That scan began before the change.
				scanned = ""
			}
		}
		if !clock.Sleep(ctx, pollPeriod) {
			return
		}
	}
}

// Scan starts a scan, or joins the one under way, and waits for its result.
func (s *Scanner) Scan(ctx context.Context) error {
	_, err := s.join(ctx)
	return err
}

func (s *Scanner) join(ctx context.Context) (fresh bool, err error) {
	s.mu.Lock()
	if fresh = s.running == nil; fresh {
		s.running = &attempt{settled: make(chan struct{})}
		go s.run(context.WithoutCancel(ctx), s.running)
	}
	current := s.running
	s.mu.Unlock()
	select {
	case <-current.settled:
		return fresh, current.err
	case <-ctx.Done():
		return fresh, ctx.Err()
	}
}

func (s *Scanner) run(ctx context.Context, a *attempt) {
	ctx, cancel := context.WithTimeout(ctx, s.Timeout)
	defer cancel()
	ended := make(chan error, 1)
	go func() {
		err := s.publish(ctx)
		s.mu.Lock()
		defer s.mu.Unlock()
		s.running = nil
		ended <- err
	}()
	select {
	case a.err = <-ended:
	case <-ctx.Done():
	}
	if ctx.Err() != nil {
		a.err = fmt.Errorf("%w: no answer within %s", inventory.ErrNVMLUnavailable, s.Timeout)
	}
	if a.err != nil {
		log.G(ctx).WithError(a.err).Warn("cannot scan the GPUs")
	}
	close(a.settled)
}

// publish takes the first root whose library works with the loaded driver. If
// none does the last report stays, and the shims check it against the host.
func (s *Scanner) publish(ctx context.Context) error {
	var faults error
	roots := s.Roots()
	for _, root := range roots {
		if _, err := FindLibrary(root); err != nil {
			continue
		}
		report, err := s.scanRoot(ctx, root)
		if err != nil {
			faults = errors.Join(faults, err)
			continue
		}
		if err := statefile.Save(s.Path, report); err != nil {
			return err
		}
		log.G(ctx).WithFields(log.Fields{"root": root, "driver": report.DriverVersion, "devices": len(report.GPUs)}).Info("scanned the GPUs")
		if len(report.Errors) > 0 {
			return errors.New(strings.Join(report.Errors, "; "))
		}
		return nil
	}
	if faults != nil {
		return fmt.Errorf("%w: %w", inventory.ErrNVMLUnavailable, faults)
	}
	return fmt.Errorf("no libnvidia-ml.so.1 under any of %q; set fence.driver_roots", roots)
}

func (s *Scanner) scanRoot(ctx context.Context, root string) (report inventory.ScanReport, err error) {
	var stderr bytes.Buffer
	command := exec.CommandContext(ctx, s.Command[0], append(s.Command[1:len(s.Command):len(s.Command)], root)...)
	command.Stderr = &stderr
	// It must not outlive the agent. The signal follows the thread, not the process.
	command.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	output, err := command.Output()
	if err != nil {
		// A crash in the library prints every thread's stack.
		return report, fmt.Errorf("%w: %.500s", err, bytes.TrimSpace(stderr.Bytes()))
	}
	return report, json.Unmarshal(output, &report)
}
