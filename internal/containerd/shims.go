package containerd

import (
	"path/filepath"
	"slices"

	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/internal/procfs"
)

// RunningShimIDs returns, for each running gpuguard shim, the ID of the sandbox or container that the
// shim was started for. It reads /proc, so it works while containerd is down.
func RunningShimIDs() []string {
	var ids []string
	for _, shim := range procfs.Named(paths.ShimBinary) {
		args := shim.Args()
		// The kernel truncates process names, so other containerd shims have the same name as gpuguard's shim.
		if filepath.Base(args[0]) != paths.ShimBinary {
			continue
		}
		if i := slices.Index(args, "-id"); i > 0 && i+1 < len(args) {
			ids = append(ids, args[i+1])
		}
	}
	return ids
}
