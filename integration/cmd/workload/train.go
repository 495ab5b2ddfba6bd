package main

import (
	"flag"
	"os"
	"os/exec"
	"os/signal"
	"syscall"
	"time"
)

// trainOptions holds the flags of the train subcommand.
type trainOptions struct {
	tracePath       string
	saveTime        time.Duration
	answer          string
	stay            bool
	immortal        bool
	artifactPath    string
	workerTracePath string
}

func parseTrainFlags(args []string) (trainOptions, error) {
	var opts trainOptions
	flags := flag.NewFlagSet("train", flag.ExitOnError)
	flags.StringVar(&opts.tracePath, "trace", "", "the file to append the trace to")
	flags.DurationVar(&opts.saveTime, "save", 0, "how long a save takes")
	flags.StringVar(&opts.answer, "answer", "", "what to write to the done FIFO after a save")
	flags.BoolVar(&opts.stay, "stay", false, "keep running after a save, until a stop signal")
	flags.BoolVar(&opts.immortal, "immortal", false, "with -stay, keep running after a stop signal too")
	flags.StringVar(&opts.artifactPath, "artifact", "", "a file that a save creates")
	flags.StringVar(&opts.workerTracePath, "worker", "",
		"the trace file of a child process to start, which handles the same signals, as a forked worker would")
	err := flags.Parse(args)
	return opts, err
}

// train imitates a training workload. It saves a checkpoint on SIGUSR1, SIGTERM or SIGQUIT, and records each step in a trace.
func train(args []string) error {
	opts, err := parseTrainFlags(args)
	if err != nil {
		return err
	}
	trace, err := openTrace(opts.tracePath)
	if err != nil {
		return err
	}

	signals := make(chan os.Signal, 8)
	signal.Notify(signals, syscall.SIGUSR1, syscall.SIGTERM, syscall.SIGQUIT)
	if opts.workerTracePath != "" {
		if err := exec.Command("/proc/self/exe", "train", "-trace", opts.workerTracePath).Start(); err != nil {
			return err
		}
	}
	trace("ready")

	// Both channels are nil unless a save is in progress.
	var saveDone, heartbeat <-chan time.Time
	hasSaved := false
	for {
		select {
		case received := <-signals:
			trace("signal " + received.String())
			isStopSignal := received != syscall.SIGUSR1
			if hasSaved && isStopSignal && !opts.immortal {
				return nil
			}
			if notice, err := os.ReadFile("/run/gpuguard/notice.json"); err == nil {
				// Leave out the final newline.
				trace("notice " + string(notice[:len(notice)-1]))
			}
			if saveDone == nil {
				saveDone = time.After(opts.saveTime)
				heartbeat = time.Tick(heartbeatInterval)
			}
		case <-heartbeat:
			trace("saving")
		case <-saveDone:
			if err := finishSave(opts, trace); err != nil {
				return err
			}
			if !opts.stay {
				return nil
			}
			saveDone = nil
			heartbeat = nil
			hasSaved = true
		}
	}
}

// finishSave writes the artifact, the trace line "saved" and the answer to gpuguard, in that order.
func finishSave(opts trainOptions, trace func(text string)) error {
	if opts.artifactPath != "" {
		if err := os.WriteFile(opts.artifactPath, []byte("weights"), 0o644); err != nil {
			return err
		}
	}
	trace("saved")
	if opts.answer == "" {
		return nil
	}
	return os.WriteFile("/run/gpuguard/done", []byte(opts.answer+"\n"), 0)
}
