// Command gpuguard-hook runs gpuguard's OCI hooks.
package main

import (
	"fmt"
	"os"

	"github.com/gpuguard/gpuguard/nvidia/ocihook"
)

func main() {
	if err := ocihook.Run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "gpuguard-hook:", err)
		os.Exit(1)
	}
}
