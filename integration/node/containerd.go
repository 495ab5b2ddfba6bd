package node

import (
	"context"
	"encoding/json"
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
	// ContainerdSocket is containerd's default socket.
	ContainerdSocket = "/run/containerd/containerd.sock"
	// VerifierDir is where containerd looks for image verifiers. It is empty unless a test fills it.
	VerifierDir = workDir + "/verifiers"
	// ByTypeRuncRoot is runc's state directory for the [GuardedByType] handler. No other handler sets that option.
	ByTypeRuncRoot = "/run/runc-by-type"

	baseSpecPath  = "/etc/containerd/base-spec.json"
	runtimePlugin = "io.containerd.cri.v1.runtime"
)

// containerdConfigTemplate is containerd's config without the runtime handlers.
// Its arguments are the sandbox image, the directory of CNI plugins and the default handler.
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

// handlerTemplate is the config of one runtime handler. Its arguments are the CRI plugin's name, the handler's name,
// the lines that select the shim, and the three runc options.
const handlerTemplate = `
[plugins.%q.containerd.runtimes.%s]
%s
base_runtime_spec = "` + baseSpecPath + `"
options = { BinaryName = %q, Root = %q, SystemdCgroup = %t }
`

// runcShimConfig selects containerd's runc shim for a handler.
const runcShimConfig = `runtime_type = "io.containerd.runc.v2"`

// gpuguardShimTemplate selects the gpuguard shim for a handler. Its argument is the shim's path.
const gpuguardShimTemplate = `runtime_type = "io.containerd.runc.v2"
runtime_path = %q
pod_annotations = ["gpuguard.io/*"]
container_annotations = ["io.kubernetes.pod.*", "io.kubernetes.container.*"]`

// ShimPath returns the path of the gpuguard shim that the node runs.
func ShimPath() string { return filepath.Join(buildDir(), "containerd-shim-gpuguard-v2") }

func cniBinDir() string { return filepath.Join(debianDir(), "usr/lib/cni") }

// renderContainerdConfig returns containerd's config, with a handler for every [Runtime].
func renderContainerdConfig(kind Kind) string {
	runc := "runc"
	defaultRuntime := Stock
	switch kind {
	case Kubernetes:
	case CgroupV2:
		runc = "runc-without-limits"
	case VM:
		// A kubelet without an API server cannot look up a RuntimeClass, so every pod gets the default handler.
		defaultRuntime = Guarded
	}
	template := containerdConfigTemplate
	plugin := runtimePlugin
	if OlderContainerd() != "" {
		template = version2ConfigTemplate
		plugin = version2Plugin
	}

	nvidiaRuntime := filepath.Join(cacheDir(), "toolkit/nvidia-container-runtime")
	gpuguardShimConfig := fmt.Sprintf(gpuguardShimTemplate, ShimPath())
	handlers := []struct {
		name       Runtime
		shimConfig string
		binary     string
		root       string
	}{
		{name: Stock, shimConfig: runcShimConfig, binary: runc},
		{name: Guarded, shimConfig: gpuguardShimConfig, binary: runc},
		{name: GuardedByType, shimConfig: `runtime_type = "io.containerd.gpuguard.v2"`, binary: runc, root: ByTypeRuncRoot},
		{name: StockNVIDIA, shimConfig: runcShimConfig, binary: nvidiaRuntime},
		{name: GuardedNVIDIA, shimConfig: gpuguardShimConfig, binary: nvidiaRuntime},
	}
	systemdCgroup := kind == VM

	config := fmt.Appendf(nil, template, Image("pause"), cniBinDir(), defaultRuntime)
	for _, h := range handlers {
		config = fmt.Appendf(config, handlerTemplate, plugin, h.name, h.shimConfig, h.binary, h.root, systemdCgroup)
	}
	return string(config)
}

// writeBaseSpec writes the OCI spec from which every container starts. The spec has a hook that mounts the simulated
// /proc/driver in the container, because a real driver's files are visible in every procfs.
func writeBaseSpec(ctx context.Context) error {
	spec, err := oci.GenerateSpec(namespaces.WithNamespace(ctx, "k8s.io"), nil, &containers.Container{})
	if err != nil {
		return err
	}
	// CRI leaves the rlimits out when it generates the spec itself.
	spec.Process.Rlimits = nil
	// The target is relative because runc runs the hook in the container's root filesystem.
	hook := specs.Hook{Path: "/bin/mount", Args: []string{"mount", "--no-mtab", "--bind", "/proc/driver", "proc/driver"}}
	spec.Hooks = &specs.Hooks{CreateContainer: []specs.Hook{hook}}

	text, err := json.Marshal(spec)
	if err != nil {
		return err
	}
	return WriteFile(baseSpecPath, string(text))
}

func (n *Node) startContainerd(ctx context.Context, kind Kind) error {
	if err := writeBaseSpec(ctx); err != nil {
		return err
	}
	if err := WriteFile(ContainerdConfigFile, renderContainerdConfig(kind)); err != nil {
		return err
	}
	if err := resetNVIDIARuntime(ctx); err != nil {
		return err
	}
	if err := n.dialContainerd(); err != nil {
		return err
	}
	n.Containerd = &Daemon{
		name: "containerd",
		args: []string{"containerd"},
		env:  debianEnvironment(),
		ready: func(ctx context.Context) error {
			_, err := n.Runtime.Status(ctx, &cri.StatusRequest{})
			return err
		},
	}
	return n.Containerd.Start(ctx)
}

// dialContainerd creates the node's CRI clients. containerd does not have to be running yet.
func (n *Node) dialContainerd() error {
	conn, err := containerd.Dial(ContainerdSocket)
	if err != nil {
		return err
	}
	n.Runtime = cri.NewRuntimeServiceClient(conn)
	n.Images = cri.NewImageServiceClient(conn)
	return nil
}
