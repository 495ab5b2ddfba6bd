package node

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"path/filepath"

	"github.com/containerd/containerd/v2/core/containers"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/containerd/containerd/v2/pkg/oci"
	specs "github.com/opencontainers/runtime-spec/specs-go"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuguard/gpuguard/internal/containerd"
)

const (
	// ContainerdSocket is the daemon's usual one.
	ContainerdSocket = "/run/containerd/containerd.sock"
	baseSpecPath     = "/etc/containerd/base-spec.json"
	// VerifierDir is where containerd looks for image verifiers. It is empty unless a test fills it.
	VerifierDir = workDir + "/verifiers"
)

const containerdConfigTemplate = `version = 3
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.nri.v1.nri"]

[plugins."io.containerd.image-verifier.v1.bindir"]
bin_dir = "` + VerifierDir + `"

[plugins."io.containerd.cri.v1.images"]
pinned_images = { sandbox = %q }
registry = { config_path = "/etc/containerd/certs.d" }

[plugins."io.containerd.cri.v1.runtime"]
# The node may lack CAP_SYS_RESOURCE, and must load no profile into the machine's kernel.
restrict_oom_score_adj = true
disable_apparmor = true
cni = { bin_dirs = [%q] }

[plugins."io.containerd.cri.v1.runtime".containerd]
default_runtime_name = %q
`

const runtimePlugin = "io.containerd.cri.v1.runtime"

const handlerTemplate = `
[plugins.%q.containerd.runtimes.%s]
%s
base_runtime_spec = "` + baseSpecPath + `"
options = { BinaryName = %q, Root = %q, SystemdCgroup = %t }
`

const gpuguardShimTemplate = `runtime_type = "io.containerd.runc.v2"
runtime_path = %q
pod_annotations = ["gpuguard.io/*"]
container_annotations = ["io.kubernetes.pod.*", "io.kubernetes.container.*"]`

// ByTypeRuncRoot is an option of the [GuardedByType] handler alone.
const ByTypeRuncRoot = "/run/runc-by-type"

// ShimPath returns the gpuguard shim that the node runs.
func ShimPath() string { return filepath.Join(buildDir(), "containerd-shim-gpuguard-v2") }

func renderContainerdConfig(kind Kind) string {
	runc, nvidia, standard := "runc", filepath.Join(cacheDir(), "toolkit/nvidia-container-runtime"), Stock
	switch kind {
	case Kubernetes:
	case CgroupV2:
		runc = "runc-without-limits"
	case VM:
		// A kubelet without an API server knows no RuntimeClass.
		standard = Guarded
	}
	template, plugin := containerdConfigTemplate, runtimePlugin
	if OlderContainerd() != "" {
		template, plugin = version2ConfigTemplate, version2Plugin
	}
	settings := fmt.Appendf(nil, template, Image("pause"), filepath.Join(debianDir(), "usr/lib/cni"), standard)
	stock, guarded := `runtime_type = "io.containerd.runc.v2"`, fmt.Sprintf(gpuguardShimTemplate, ShimPath())
	for _, handler := range []struct {
		name               Runtime
		shim, binary, root string
	}{
		{Stock, stock, runc, ""},
		{Guarded, guarded, runc, ""},
		{GuardedByType, `runtime_type = "io.containerd.gpuguard.v2"`, runc, ByTypeRuncRoot},
		{StockNVIDIA, stock, nvidia, ""},
		{GuardedNVIDIA, guarded, nvidia, ""},
	} {
		settings = fmt.Appendf(settings, handlerTemplate, plugin, handler.name, handler.shim, handler.binary, handler.root, kind == VM)
	}
	return string(settings)
}

// writeBaseSpec has the simulated driver's files show in every container's
// procfs, as a real driver's do.
func writeBaseSpec(ctx context.Context) error {
	spec, err := oci.GenerateSpec(namespaces.WithNamespace(ctx, "k8s.io"), nil, &containers.Container{})
	if err != nil {
		return err
	}
	// CRI leaves these out of a spec of its own making.
	spec.Process.Rlimits = nil
	// runc runs the hook in the root filesystem.
	spec.Hooks = &specs.Hooks{CreateContainer: []specs.Hook{{Path: "/bin/mount", Args: []string{"mount", "--no-mtab", "--bind", "/proc/driver", "proc/driver"}}}}
	text, err := json.Marshal(spec)
	return errors.Join(err, WriteFile(baseSpecPath, string(text)))
}

func (n *Node) startContainerd(ctx context.Context, kind Kind) error {
	err := errors.Join(
		writeBaseSpec(ctx),
		WriteFile(ContainerdConfigFile, renderContainerdConfig(kind)),
		resetNVIDIARuntime(ctx),
		n.dialContainerd(),
	)
	if err != nil {
		return err
	}
	n.Containerd = &Daemon{name: "containerd", args: []string{"containerd"}, env: debianEnvironment(), ready: func(ctx context.Context) error {
		_, err := n.Runtime.Status(ctx, &cri.StatusRequest{})
		return err
	}}
	return n.Containerd.Start(ctx)
}

func (n *Node) dialContainerd() error {
	conn, err := containerd.Dial(ContainerdSocket)
	n.Runtime, n.Images = cri.NewRuntimeServiceClient(conn), cri.NewImageServiceClient(conn)
	return err
}
