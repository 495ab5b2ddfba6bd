package node

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"
)

const (
	logDir = workDir + "/logs"
	// logTail is how many lines of each log a failed run prints.
	logTail = 20
)

// Daemon is a long-running process of the node.
type Daemon struct {
	name    string
	args    []string
	env     []string
	ready   func(context.Context) error
	command *exec.Cmd
}

// Start starts the daemon unless it runs, and waits until it answers.
func (d *Daemon) Start(ctx context.Context) error {
	if d.command != nil {
		return nil
	}
	if err := os.MkdirAll(logDir, 0o755); err != nil {
		return err
	}
	log, err := os.OpenFile(filepath.Join(logDir, d.name), os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o644)
	if err != nil {
		return err
	}
	defer log.Close()
	command := exec.Command(d.args[0], d.args[1:]...)
	command.Stdout, command.Stderr, command.Env, command.Dir = log, log, d.env, workDir
	if err := command.Start(); err != nil {
		return err
	}
	d.command = command
	return Eventually(ctx, Timeout(), d.name+" to answer", func() error { return d.ready(ctx) })
}

// Supervise starts the daemon, and again as long as it exits, as systemd would.
func (d *Daemon) Supervise(ctx context.Context) error {
	return Eventually(ctx, Timeout(), d.name+" to stay up", func() error {
		if d.command != nil && !slices.Contains(Processes(d.args[0]), d.PID()) {
			d.Stop(syscall.SIGKILL)
		}
		attempt, cancel := context.WithTimeout(ctx, time.Second)
		defer cancel()
		return errors.Join(d.Start(attempt), d.ready(ctx))
	})
}

// PID returns that of the running daemon.
func (d *Daemon) PID() int { return d.command.Process.Pid }

// Restart stops the daemon, and starts it with further variables in its environment.
func (d *Daemon) Restart(ctx context.Context, variables ...string) error {
	d.Stop(syscall.SIGTERM)
	usual := d.env
	defer func() { d.env = usual }()
	if d.env == nil {
		d.env = os.Environ()
	}
	d.env = slices.Concat(d.env, variables)
	return d.Start(ctx)
}

// Stop ends the daemon with a signal, and leaves its children alone.
func (d *Daemon) Stop(signal syscall.Signal) {
	if d.command != nil {
		_ = d.command.Process.Signal(signal)
		_ = d.command.Wait()
		d.command = nil
	}
}

// Signal sends a signal to the running daemon.
func (d *Daemon) Signal(signal syscall.Signal) error { return d.command.Process.Signal(signal) }

// Log returns all that the daemon has printed.
func (d *Daemon) Log() string {
	log, _ := os.ReadFile(filepath.Join(logDir, d.name))
	return string(log)
}

func printLogs() {
	logs, _ := os.ReadDir(logDir)
	for _, log := range logs {
		lines := strings.SplitAfter((&Daemon{name: log.Name()}).Log(), "\n")
		fmt.Fprintf(os.Stderr, "--- the end of %s's log\n%s", log.Name(), strings.Join(lines[max(len(lines)-logTail, 0):], ""))
	}
}

// Exec runs a command somewhere, and returns its standard output. An error
// includes its standard error.
type Exec func(ctx context.Context, command ...string) (string, error)

// Run is the [Exec] of the node itself.
func Run(ctx context.Context, args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, Timeout())
	defer cancel()
	var stderr bytes.Buffer
	command := exec.CommandContext(ctx, args[0], args[1:]...)
	command.Stderr = &stderr
	output, err := command.Output()
	if err != nil {
		err = fmt.Errorf("%s: %w: %s", strings.Join(args, " "), err, bytes.TrimSpace(stderr.Bytes()))
	}
	return string(output), err
}

// Timeout returns how long any step may take on a busy machine. It only limits how long
// a failing test runs, and is not a performance target. The VM's emulated CPU is slower.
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

// Eventually calls check until it succeeds, and otherwise returns its last error.
func Eventually(ctx context.Context, limit time.Duration, what string, check func() error) error {
	ctx, cancel := context.WithTimeout(ctx, limit)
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

// WriteFile writes a file and the directories above it.
func WriteFile(path, content string) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	return os.WriteFile(path, []byte(content), 0o644)
}

// Processes returns the PIDs of the node's processes that have the given argument.
func Processes(argument string) (pids []int) {
	paths, _ := filepath.Glob("/proc/[0-9]*/cmdline")
	for _, path := range paths {
		var pid int
		cmdline, _ := os.ReadFile(path)
		if _, err := fmt.Sscanf(path, "/proc/%d/", &pid); err == nil && strings.Contains("\x00"+string(cmdline), "\x00"+argument+"\x00") {
			pids = append(pids, pid)
		}
	}
	return pids
}
