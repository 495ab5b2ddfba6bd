package node

import (
	"context"
	"fmt"
	"path/filepath"

	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuguard/gpuguard/storage/imagestore"
)

const containerdSocket = "/run/containerd/containerd.sock"

const containerdConfig = `version = 3
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.nri.v1.nri"]

[plugins."io.containerd.cri.v1.images"]
pinned_images = { sandbox = %[1]q }
registry = { config_path = "/etc/containerd/certs.d" }

[plugins."io.containerd.cri.v1.runtime"]
# The node may lack CAP_SYS_RESOURCE, and must load no profile into the machine's kernel.
restrict_oom_score_adj = true
disable_apparmor = true
cni = { bin_dirs = [%[2]q] }

[plugins."io.containerd.cri.v1.runtime".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = { BinaryName = %[3]q }

[plugins."io.containerd.cri.v1.runtime".containerd.runtimes.gpuguard]
runtime_type = "io.containerd.runc.v2"
runtime_path = %[4]q
pod_annotations = ["gpuguard.io/*"]
container_annotations = ["io.kubernetes.pod.*", "io.kubernetes.container.*"]
options = { BinaryName = %[3]q }

[plugins."io.containerd.cri.v1.runtime".containerd.runtimes.gpuguard-by-type]
runtime_type = "io.containerd.gpuguard.v2"
options = { BinaryName = %[3]q, Root = %[5]q }
`

// ByTypeRuncRoot is an option of the [GuardedByType] handler alone.
const ByTypeRuncRoot = "/run/runc-by-type"

// ShimPath returns the gpuguard shim that the node runs.
func ShimPath() string { return filepath.Join(buildDir(), "containerd-shim-gpuguard-v2") }

func (n *Node) startContainerd(ctx context.Context, kind Kind) error {
	runc := "runc"
	if kind == CgroupV2 {
		runc = "runc-without-limits"
	}
	settings := fmt.Sprintf(containerdConfig, Image("pause"), filepath.Join(debianDir(), "usr/lib/cni"), runc, ShimPath(), ByTypeRuncRoot)
	if err := WriteFile("/etc/containerd/config.toml", settings); err != nil {
		return err
	}
	conn, err := imagestore.Dial(containerdSocket)
	if err != nil {
		return err
	}
	n.Runtime, n.Images = cri.NewRuntimeServiceClient(conn), cri.NewImageServiceClient(conn)
	n.Containerd = &Daemon{name: "containerd", args: []string{"containerd"}, env: debianEnvironment(), ready: func(ctx context.Context) error {
		_, err := n.Runtime.Status(ctx, &cri.StatusRequest{})
		return err
	}}
	return n.Containerd.Start(ctx)
}
