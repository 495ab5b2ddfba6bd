// Command gpuguard-hook runs gpuguard's OCI hooks.
package main

import (
	"fmt"
	"os"

	"github.com/gpuguard/gpuguard/hooks/oci"
)

func main() {
	if err := oci.Run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "gpuguard-hook:", err)
		os.Exit(1)
	}
}
