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

// CheckpointPolicy says when and how gpuguard signals a workload to save a checkpoint.
type CheckpointPolicy struct {
	// Signal is the checkpoint signal. It is 0 if the workload has not opted in.
	Signal syscall.Signal
	// Timeout is the time that the workload needs to save. 0 means the pod's grace period.
	Timeout time.Duration
	Target  Target
	// Containers names the containers that get the signal. An empty list means all containers of the pod.
	Containers []string

	// OnStop, OnNotice and OnWarning select the events that trigger the signal.
	OnStop    bool
	OnNotice  bool
	OnWarning bool

	// InterruptedExitCode is the exit code that is reported when an interrupted workload exits with 0.
	// The annotation value "keep" sets it to 0.
	InterruptedExitCode uint32
}

// Target selects the processes that get the checkpoint signal.
type Target struct {
	Mode TargetMode
	// Pattern is the glob that selects processes by name when Mode is [TargetName].
	Pattern string
}

// TargetMode is a method of selecting processes.
type TargetMode string

// The values of gpuguard.io/checkpoint-target.
const (
	TargetAuto     TargetMode = "auto"
	TargetMain     TargetMode = "main"
	TargetHandlers TargetMode = "handlers"
	TargetName     TargetMode = "name"
)

const (
	// lastSignal is the highest signal number on Linux, SIGRTMAX.
	lastSignal = 64
	maxTimeout = 24 * time.Hour
)

var containerNamePattern = regexp.MustCompile(`^[a-z0-9]([-a-z0-9]*[a-z0-9])?$`)

// Covers reports whether the named container gets the signal.
func (c CheckpointPolicy) Covers(container string) bool {
	if c.Signal == 0 {
		return false
	}
	return len(c.Containers) == 0 || slices.Contains(c.Containers, container)
}

func (c *CheckpointPolicy) setSignal(value string) error {
	// "none" lets a pod opt out when the operator has configured a default signal.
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
	c.Timeout, err = units.ParseDuration(value)
	if err != nil {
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
		if !isFileNamePattern(pattern) {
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

// isFileNamePattern reports whether pattern is a valid glob for a file name without a directory.
func isFileNamePattern(pattern string) bool {
	if pattern == "" || strings.Contains(pattern, "/") {
		return false
	}
	_, err := path.Match(pattern, "")
	return err == nil
}

func (c *CheckpointPolicy) setContainers(value string) (err error) {
	c.Containers, err = splitList(value)
	if err != nil {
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
	c.OnStop = false
	c.OnNotice = false
	c.OnWarning = false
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
