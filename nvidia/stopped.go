package nvidia

import (
	"os"
	"syscall"
)

// whileStopped stops a process with SIGSTOP, and runs prepare and start concurrently. It continues
// the process if prepare succeeds, and kills the process if prepare fails. It always waits for
// start to return.
func whileStopped(pid int, prepare, start func() error) error {
	process, err := os.FindProcess(pid)
	if err != nil {
		return err
	}
	defer func() { _ = process.Release() }()
	if err := process.Signal(syscall.SIGSTOP); err != nil {
		return err
	}

	started := make(chan error, 1)
	go func() { started <- start() }()

	if err := prepare(); err != nil {
		_ = process.Kill()
		<-started
		return err
	}
	if err := process.Signal(syscall.SIGCONT); err != nil {
		<-started
		return err
	}
	return <-started
}
