// Command containerd-shim-gpuguard-v2 is containerd's runc shim with a GPU
// fence and a stop sequence that gives workloads time to save a checkpoint.
package main

import (
	"context"

	"github.com/gpuguard/gpuguard/shim"
)

func main() {
	shim.Run(context.Background())
}
