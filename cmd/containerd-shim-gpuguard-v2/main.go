// Command containerd-shim-gpuguard-v2 is containerd's runc shim with a GPU
// fence and a stop sequence that lets jobs save.
package main

import (
	"context"

	"github.com/gpuguard/gpuguard/shim"
)

func main() {
	shim.Run(context.Background())
}
