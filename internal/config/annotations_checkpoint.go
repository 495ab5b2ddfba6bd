package config

import (
	"fmt"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/moby/sys/signal"

	"github.com/gpuguard/gpuguard/internal/units"
)

// CheckpointPolicy says how a job wants to be told to save.
type CheckpointPolicy struct {
	// Signal is 0 for a workload that has not opted in.
	Signal syscall.Signal
	// Timeout is the time the job needs; 0 stands for the pod's grace period.
	Timeout time.Duration
	Target  Target
	// Containers is empty to cover all of them.
	Containers []string

	OnStop, OnNotice, OnWarning bool

	// InterruptedExitCode replaces an interrupted job's 0. "keep" is 0.
	InterruptedExitCode uint32
}

// Target chooses the processes that get the signal.
type Target struct {
	Mode TargetMode
	// Pattern is the glob of [TargetName].
	Pattern string
}

// TargetMode is a way to choose processes.
type TargetMode string

// The values of gpuguard.io/checkpoint-target.
const (
	TargetAuto     TargetMode = "auto"
	TargetMain     TargetMode = "main"
	TargetHandlers TargetMode = "handlers"
	TargetName     TargetMode = "name"
)

const (
	lastSignal = 64
	maxTimeout = 24 * time.Hour
)

var containerNamePattern = regexp.MustCompile(`^[a-z0-9]([-a-z0-9]*[a-z0-9])?$`)

// Covers reports whether the named container gets the signal.
func (c CheckpointPolicy) Covers(container string) bool {
	return c.Signal != 0 && (len(c.Containers) == 0 || slices.Contains(c.Containers, container))
}

func (c *CheckpointPolicy) setSignal(value string) error {
	// Lets a pod opt out where the operator has set a default.
	if value == "none" {
		c.Signal = 0
		return nil
	}
	sig, err := signal.ParseSignal(value)
	if err != nil || sig < 1 || sig > lastSignal {
		return fmt.Errorf("%q is not a signal such as SIGUSR1, usr1 or 10", value)
	}
	if sig == syscall.SIGKILL || sig == syscall.SIGSTOP {
		return fmt.Errorf("no program can catch %q; choose a signal such as SIGUSR1", value)
	}
	c.Signal = sig
	return nil
}

func (c *CheckpointPolicy) setTimeout(value string) (err error) {
	if c.Timeout, err = units.ParseDuration(value); err != nil {
		return err
	}
	if c.Timeout == 0 || c.Timeout > maxTimeout {
		return fmt.Errorf("%q must be more than 0 and at most 24h", value)
	}
	return nil
}

func (c *CheckpointPolicy) setTarget(value string) error {
	if pattern, ok := strings.CutPrefix(value, "name:"); ok {
		pattern = strings.TrimSpace(pattern)
		if _, err := path.Match(pattern, ""); err != nil || pattern == "" || strings.Contains(pattern, "/") {
			return fmt.Errorf("%q is not a pattern for a file name, such as train*.py", pattern)
		}
		c.Target = Target{Mode: TargetName, Pattern: pattern}
		return nil
	}
	mode := TargetMode(value)
	if mode != TargetAuto && mode != TargetMain && mode != TargetHandlers {
		return fmt.Errorf("%q is not auto, main, handlers or name:PATTERN", value)
	}
	c.Target = Target{Mode: mode}
	return nil
}

func (c *CheckpointPolicy) setContainers(value string) (err error) {
	if c.Containers, err = splitList(value); err != nil {
		return err
	}
	for _, name := range c.Containers {
		if !containerNamePattern.MatchString(name) {
			return fmt.Errorf("%q is not a container name; separate names with commas", name)
		}
	}
	return nil
}

func (c *CheckpointPolicy) setTriggers(value string) error {
	triggers, err := splitList(value)
	if err != nil {
		return err
	}
	c.OnStop, c.OnNotice, c.OnWarning = false, false, false
	for _, trigger := range triggers {
		switch trigger {
		case "stop":
			c.OnStop = true
		case "notice":
			c.OnNotice = true
		case "warning":
			c.OnWarning = true
		default:
			return fmt.Errorf("%q is not stop, notice or warning", trigger)
		}
	}
	return nil
}

func (c *CheckpointPolicy) setExitCode(value string) error {
	if value == "keep" {
		c.InterruptedExitCode = 0
		return nil
	}
	code, err := strconv.ParseUint(value, 10, 8)
	if err != nil {
		return fmt.Errorf("%q is neither keep nor an exit code up to 255", value)
	}
	c.InterruptedExitCode = uint32(code)
	return nil
}
