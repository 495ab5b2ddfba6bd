package containerd

import (
	"path/filepath"
	"slices"

	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/internal/procfs"
)

// RunningShimIDs returns the ID of the sandbox or container that each running shim of
// gpuguard's was started for. It needs no containerd.
func RunningShimIDs() (ids []string) {
	for _, shim := range procfs.Named(paths.ShimBinary) {
		args := shim.Args()
		if at := slices.Index(args, "-id"); at > 0 && at+1 < len(args) && filepath.Base(args[0]) == paths.ShimBinary {
			ids = append(ids, args[at+1])
		}
	}
	return ids
}
