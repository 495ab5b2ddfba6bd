package node

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"strings"
	"syscall"
)

// launch starts the node's PID 1 and cleans up after it. The mounts, the
// network and the disk go with the namespaces; only the cgroups need removing.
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

	groups, err := makeCgroups(opts.Kind)
	defer func() {
		if err = errors.Join(err, groups.remove()); err != nil {
			status = 1
		}
	}()
	if err != nil {
		return 1, err
	}
	self, err := os.Executable()
	if err != nil {
		return 1, err
	}
	command := exec.Command(self, os.Args[1:]...)
	command.Stdout, command.Stderr = os.Stdout, os.Stderr
	command.Env = append(environment(), stageVariable+"="+stageInit, CgroupsVariable+"="+strings.Join(groups.paths(), "\n"))
	command.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags: syscall.CLONE_NEWPID | syscall.CLONE_NEWNS | syscall.CLONE_NEWNET | syscall.CLONE_NEWIPC | syscall.CLONE_NEWUTS,
		// Ending PID 1 ends the node, also when this process is killed outright.
		Pdeathsig: syscall.SIGKILL,
		// Ctrl-C is for this process alone to handle.
		Setsid: true,
	}
	// Pdeathsig follows the thread, not the process.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := command.Start(); errors.Is(err, syscall.EPERM) {
		return 1, fmt.Errorf("%w: cannot make namespaces: %w", ErrMissing, err)
	} else if err != nil {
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
		err := command.Process.Kill()
		groups.thaw()
		<-exited
		return 1, errors.Join(fmt.Errorf("stopped by a signal (%s)", received), err)
	}
}
