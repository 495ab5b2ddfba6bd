// Command gpuguard-verifier is an image verifier for containerd's bindir plugin.
package main

import (
	"context"
	"fmt"
	"os"

	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/storage/verifier"
)

func main() {
	allow, reason := verifier.Run(context.Background(), paths.GateSocket, os.Args[1:], os.Stdin)
	fmt.Println(reason)
	if !allow {
		os.Exit(1)
	}
}
