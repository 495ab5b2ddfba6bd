package node

import (
	"context"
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
	// name is used in errors, and is the name of the log file.
	name string
	args []string
	// env is the daemon's environment. If it is nil, the daemon inherits the environment of this process.
	env []string
	// ready returns nil when the daemon serves requests.
	ready func(context.Context) error
	// command is nil before Start and after Stop.
	command *exec.Cmd
}

// Start starts the daemon and waits until it is ready. It does nothing if the daemon has been started and not stopped.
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
	command.Stdout = log
	command.Stderr = log
	command.Env = d.env
	command.Dir = workDir
	if err := command.Start(); err != nil {
		return err
	}
	d.command = command
	return Eventually(ctx, Timeout(), d.name+" to be ready", func() error { return d.ready(ctx) })
}

// Supervise starts the daemon and waits until it is ready. Like systemd, it restarts a daemon that exits meanwhile.
func (d *Daemon) Supervise(ctx context.Context) error {
	return Eventually(ctx, Timeout(), d.name+" to stay up", func() error {
		hasExited := d.command != nil && !slices.Contains(Processes(d.args[0]), d.PID())
		if hasExited {
			// Reap the process, so that Start starts a new one.
			d.Stop(syscall.SIGKILL)
		}
		startCtx, cancel := context.WithTimeout(ctx, time.Second)
		defer cancel()
		if err := d.Start(startCtx); err != nil {
			return err
		}
		// Start does not check a daemon that an earlier attempt has started.
		return d.ready(ctx)
	})
}

// PID returns the process ID of the daemon, which must be running.
func (d *Daemon) PID() int { return d.command.Process.Pid }

// Restart stops the daemon and starts it again. The variables are added to its environment for this start only.
func (d *Daemon) Restart(ctx context.Context, variables ...string) error {
	d.Stop(syscall.SIGTERM)
	originalEnv := d.env
	defer func() { d.env = originalEnv }()
	if d.env == nil {
		d.env = os.Environ()
	}
	d.env = slices.Concat(d.env, variables)
	return d.Start(ctx)
}

// Stop sends the daemon a signal and waits until it exits. The daemon's children get no signal.
func (d *Daemon) Stop(signal syscall.Signal) {
	if d.command != nil {
		_ = d.command.Process.Signal(signal)
		_ = d.command.Wait()
		d.command = nil
	}
}

// Signal sends a signal to the daemon, which must be running.
func (d *Daemon) Signal(signal syscall.Signal) error { return d.command.Process.Signal(signal) }

// Log returns everything that the daemon has printed, including its output before any restart.
func (d *Daemon) Log() string { return readLog(d.name) }

func readLog(name string) string {
	log, _ := os.ReadFile(filepath.Join(logDir, name))
	return string(log)
}

// printLogs prints the last lines of every daemon's log.
func printLogs() {
	logs, _ := os.ReadDir(logDir)
	for _, log := range logs {
		lines := strings.SplitAfter(readLog(log.Name()), "\n")
		tail := lines[max(len(lines)-logTail, 0):]
		fmt.Fprintf(os.Stderr, "--- the end of %s's log\n%s", log.Name(), strings.Join(tail, ""))
	}
}
