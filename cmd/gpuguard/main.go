// Command gpuguard is the command-line tool. It also runs the two node services: the agent and the gate.
package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/gpuguard/gpuguard/cmd/gpuguard/commands"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	err := commands.New().Run(ctx, os.Args)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "gpuguard:", err)
		os.Exit(1)
	}
}
