package bench

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/integration/fencetest"
	"github.com/gpuguard/gpuguard/integration/node"
)

// driverFiles is about the number of files that a real driver's CDI spec mounts.
const driverFiles = 60

// WriteDriverSpec installs a CDI spec on the host that is as large as a real driver's spec. It leaves out the
// hooks of NVIDIA's toolkit, which would add the same time to both sides of a comparison, and much noise.
func WriteDriverSpec(b *testing.B) {
	b.Helper()
	var spec strings.Builder
	spec.WriteString("cdiVersion: 0.5.0\nkind: nvidia.com/gpu\ndevices:\n")
	for index, gpu := range node.GPUs {
		for _, name := range []string{fmt.Sprint(index), gpu.UUID} {
			fmt.Fprintf(&spec, "- name: %q\n  containerEdits:\n    deviceNodes:\n", name)
			for _, path := range fencetest.Paths(fencetest.Nodes(gpu)) {
				fmt.Fprintf(&spec, "    - path: %s\n", path)
			}
		}
	}

	spec.WriteString("containerEdits:\n  deviceNodes:\n  - path: /dev/nvidiactl\n  - path: /dev/nvidia-uvm\n  mounts:\n")
	for index := range driverFiles {
		containerPath := fmt.Sprint("/usr/lib64/libcuda.so.", index)
		hostPath := "/run/bench" + containerPath
		require.NoError(b, node.WriteFile(hostPath, ""))
		fmt.Fprintf(&spec, "  - hostPath: %s\n    containerPath: %s\n", hostPath, containerPath)
		spec.WriteString("    options:\n    - ro\n    - nosuid\n    - nodev\n    - rbind\n    - rprivate\n")
	}
	require.NoError(b, node.WriteFile("/etc/cdi/nvidia.yaml", spec.String()))
}
