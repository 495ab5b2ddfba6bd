// Package oci holds the OCI hooks that gpuguard-hook runs. A hook runs as root
// beside an untrusted image, so it takes no path, variable or program from it.
package oci

import (
	"errors"

	"github.com/gpuguard/gpuguard/internal/version"
)

// Run runs the hook that the arguments name.
func Run(args []string) error {
	if len(args) >= 2 && args[0] == "narrow-procfs" {
		return narrowProcfs(args[1], args[2:])
	}
	return errors.New("version " + version.Version + ", run by runc as: gpuguard-hook narrow-procfs ROOTFS [BUS-ID...]")
}
