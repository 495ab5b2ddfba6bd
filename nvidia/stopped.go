package nvidia

import (
	"cmp"
	"os"
	"syscall"
)

// whileStopped runs prepare beside start, and keeps the process from running
// until prepare has succeeded.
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
	if err = prepare(); err == nil {
		err = process.Signal(syscall.SIGCONT)
	} else {
		_ = process.Kill()
	}
	return cmp.Or(err, <-started)
}
