package node

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"slices"
	"strings"
	"syscall"
)

// launch starts the node's PID 1, waits until it exits, and removes the node's cgroups.
// The mounts, the network and the disk need no cleanup: they disappear with the namespaces.
func launch(opts Options) (status int, err error) {
	if err := checkPrerequisites(opts.Kind); err != nil {
		return 1, err
	}
	if err := enterDelegatedScope(opts.Kind); err != nil {
		return 1, err
	}
	if err := build(opts); err != nil {
		return 1, err
	}
	interrupts := make(chan os.Signal, 1)
	signal.Notify(interrupts, syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGQUIT)
	defer signal.Stop(interrupts)

	// Register the cleanup before checking the error, because makeCgroups may have created some of the cgroups.
	groups, err := makeCgroups(opts.Kind)
	defer func() {
		err = errors.Join(err, groups.remove())
		if err != nil {
			status = 1
		}
	}()
	if err != nil {
		return 1, err
	}

	command, err := initCommand(groups)
	if err != nil {
		return 1, err
	}
	// The kernel sends Pdeathsig when the thread that started the child exits, even if the process continues.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := command.Start(); err != nil {
		if errors.Is(err, syscall.EPERM) {
			return 1, fmt.Errorf("%w: cannot make namespaces: %w", ErrMissing, err)
		}
		return 1, err
	}

	exited := make(chan struct{})
	go func() {
		defer close(exited)
		_ = command.Wait()
	}()
	select {
	case <-exited:
		return command.ProcessState.ExitCode(), nil
	case received := <-interrupts:
		killErr := command.Process.Kill()
		groups.thaw()
		<-exited
		return 1, errors.Join(fmt.Errorf("stopped by a signal (%s)", received), killErr)
	}
}

// argumentsForNode returns this program's arguments without -test.testlogfile. The go command passes that flag when it caches test
// results. The flag names a file in the go command's temporary directory, which a node cannot write.
func argumentsForNode() []string {
	return slices.DeleteFunc(slices.Clone(os.Args[1:]), func(argument string) bool {
		return strings.HasPrefix(argument, "-test.testlogfile")
	})
}

// initCommand returns the command that runs this program as PID 1 of new namespaces.
func initCommand(groups nodeCgroups) (*exec.Cmd, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	command := exec.Command(self, argumentsForNode()...)
	command.Stdout = os.Stdout
	command.Stderr = os.Stderr
	command.Env = append(environment(),
		stageVariable+"="+stageInit,
		CgroupsVariable+"="+strings.Join(groups.paths(), "\n"),
	)
	command.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags: syscall.CLONE_NEWPID | syscall.CLONE_NEWNS | syscall.CLONE_NEWNET | syscall.CLONE_NEWIPC | syscall.CLONE_NEWUTS,
		// If the launcher is killed with SIGKILL, the kernel kills PID 1, and with it every process of the node.
		Pdeathsig: syscall.SIGKILL,
		// The node gets its own session, so that only the launcher receives Ctrl-C.
		Setsid: true,
	}
	return command, nil
}
