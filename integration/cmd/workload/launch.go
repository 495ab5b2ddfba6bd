package main

import (
	"errors"
	"flag"
	"os"
	"os/exec"
	"os/signal"
	"syscall"
)

// launch imitates torchrun. It runs each script as a rank in a separate session, and forwards SIGTERM to the process
// group of each rank. Like torchrun, it dies on SIGUSR1.
func launch(args []string) error {
	flags := flag.NewFlagSet("launch", flag.ExitOnError)
	name := flags.String("name", "pt_elastic", "the name of the launcher's process")
	if err := flags.Parse(args); err != nil {
		return err
	}
	// This is the process name of torchrun.
	if err := os.WriteFile("/proc/self/comm", []byte(*name), 0); err != nil {
		return err
	}
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGTERM, syscall.SIGUSR1)

	var ranks []*exec.Cmd
	for _, script := range flags.Args() {
		rank := exec.Command("sh", "-c", "exec "+script)
		rank.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
		if err := rank.Start(); err != nil {
			return err
		}
		ranks = append(ranks, rank)
	}

	go func() {
		received := <-signals
		if received == syscall.SIGUSR1 {
			// This is the exit code that is reported for a process that the signal has killed.
			os.Exit(128 + int(syscall.SIGUSR1))
		}
		for _, rank := range ranks {
			_ = syscall.Kill(-rank.Process.Pid, syscall.SIGTERM)
		}
	}()

	var errs []error
	for _, rank := range ranks {
		errs = append(errs, rank.Wait())
	}
	return errors.Join(errs...)
}
