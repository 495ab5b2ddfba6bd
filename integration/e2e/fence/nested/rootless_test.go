package nested

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/integration/fencetest"
	"github.com/gpuguard/gpuguard/integration/node"
)

// runRootless runs runc in a user namespace with the prestart hook, as a rootless dockerd does for "--gpus all".
const runRootless = `set -e
mkdir -p /tmp/bundle/rootfs && cd /tmp/bundle && tar -xf /nested.tar -C rootfs
cat >config.json <<'SPEC'
{
  "ociVersion": "1.0.2", "root": {"path": "rootfs"},
  "process": {"cwd": "/", "args": ["nvidia-smi", "-L"], "env": ["PATH=/usr/bin", "NVIDIA_VISIBLE_DEVICES=all"]},
  "mounts": [{"destination": "/proc", "type": "proc", "source": "proc"}, {"destination": "/dev", "type": "tmpfs", "source": "tmpfs"}],
  "hooks": {"prestart": [{"path": "/usr/bin/nvidia-container-runtime-hook", "args": ["nvidia-container-runtime-hook", "prestart"]}]},
  "linux": {"namespaces": [{"type": "mount"}, {"type": "pid"}]}
}
SPEC
unshare --map-root-user --mount runc --root=/tmp/runc --rootless=true run rootless`

func TestRootlessNestedContainerGetsItsGPU(t *testing.T) {
	n := suite.Node(t)
	image, err := n.DockerImage()
	require.NoError(t, err)
	in := n.RunPod(t, privilegedPod("rootless", image, 1)).In["main"]
	assert.Equal(t, fencetest.SMIListing(fencetest.Allocated(t, in)[0].UUID), node.Must(t, in, "sh", "-c", runRootless))
}
