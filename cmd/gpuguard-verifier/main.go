// Command gpuguard-verifier is an image verifier for containerd's bindir plugin. It calls
// the gate for every pull, including the pulls that do not come from kubelet.
package main

import (
	"context"
	"fmt"
	"os"

	"github.com/gpuguard/gpuguard/internal/paths"
)

func main() {
	allow, reason := run(context.Background(), paths.GateSocket, os.Args[1:], os.Stdin)
	fmt.Println(reason)
	if !allow {
		os.Exit(1)
	}
}
