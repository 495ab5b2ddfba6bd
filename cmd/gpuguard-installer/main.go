// Command gpuguard-installer runs in the Helm chart's privileged pods. It copies gpuguard's
// files to the host, runs "gpuguard install" there, and labels the Node.
package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"syscall"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	err := run(ctx, os.Args[1:])
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "gpuguard-installer:", err)
		os.Exit(1)
	}
}
