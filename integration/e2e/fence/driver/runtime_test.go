package driver

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/gpuguard/gpuguard/integration/fencetest"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

// withEnv returns the container with one more environment variable.
func withEnv(container corev1.Container, name, value string) corev1.Container {
	container.Env = append(container.Env, corev1.EnvVar{Name: name, Value: value})
	return container
}

// greedyPod returns a pod in which each container requests all GPUs from nvidia-container-runtime in a different
// way. Only the container "more" has a GPU limit.
func greedyPod(runtime node.Runtime) *corev1.Pod {
	more := node.WithGPUs(node.Container("more"), 1)
	more = withEnv(more, "NVIDIA_VISIBLE_DEVICES", "all")
	more = withEnv(more, "NVIDIA_IMEX_CHANNELS", "0")

	byVariable := withEnv(node.Container("variable"), "NVIDIA_VISIBLE_DEVICES", "all")
	oldImage := withEnv(node.Container("old-image"), "CUDA_VERSION", "9.0")

	privileged := node.Privileged(node.Container("privileged"))
	privileged = withEnv(privileged, "NVIDIA_VISIBLE_DEVICES", "all")
	privileged = withEnv(privileged, "NVIDIA_MIG_CONFIG_DEVICES", "all")

	byMount := node.Container("mount")
	byMount.VolumeMounts = []corev1.VolumeMount{{Name: "null", MountPath: "/var/run/nvidia-container-devices/all"}}

	pod := node.Pod("greedy-"+string(runtime), runtime, more, byVariable, oldImage, privileged, byMount)
	pod.Spec.Volumes = []corev1.Volume{{
		Name:         "null",
		VolumeSource: corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: "/dev/null"}},
	}}
	return pod
}

func TestPodCannotRequestGPUsFromNVIDIARuntime(t *testing.T) {
	n := suite.Node(t)
	node.Toolkit(t, "nvidia-container-runtime")

	stock := n.RunPod(t, greedyPod(node.StockNVIDIA)).In
	allGPUPaths := fencetest.Paths(fencetest.Nodes(node.GPUs...))
	for name, in := range stock {
		opened := fencetest.Opened(t, in, fencetest.FencedNodes())
		require.Subset(t, opened, allGPUPaths, "container %s must open all GPUs on the stock shim", name)
	}

	guarded := n.RunPod(t, greedyPod(node.GuardedNVIDIA)).In
	allocatedNodes := fencetest.Nodes(fencetest.Allocated(t, guarded["more"])...)
	wantByContainer := map[string][]inventory.DeviceNode{
		"more":       allocatedNodes,
		"privileged": allocatedNodes,
		"variable":   nil,
		"old-image":  nil,
		"mount":      nil,
	}
	for name, want := range wantByContainer {
		t.Run(name, func(t *testing.T) {
			fencetest.AssertExactly(t, guarded[name], fencetest.FencedNodes(), want)
		})
	}
}

func TestNestedDockerWithNVIDIARuntime(t *testing.T) {
	n := suite.Node(t)
	node.Toolkit(t, "nvidia-container-runtime")
	var docker fencetest.DockerPod
	docker.GPUs = 2
	docker.Sidecar = true
	pod := docker.Pod(t, n, "chained")
	pod.Spec.RuntimeClassName = new(string(node.GuardedNVIDIA))
	runner := n.RunPod(t, pod).In["runner"]
	want := fencetest.SMIListing(fencetest.UUIDs(fencetest.Allocated(t, runner)...)...)
	dockerRun := fencetest.Docker(t, runner)

	// nvidia-container-runtime has changed the variable in the environment of the runner's init process.
	assert.Contains(t, node.Must(t, runner, "cat", "/proc/1/environ"), "NVIDIA_VISIBLE_DEVICES=void\x00")
	for _, request := range []string{"all", "device=void"} {
		assert.Equal(t, want, node.Must(t, dockerRun("--gpus="+request), "nvidia-smi", "-L"), request)
	}
}

// The GPU Operator configures the device plugin to use CDI. It gives nvidia-container-runtime a default CDI kind
// under which no single GPU can be named.
func TestPrivilegedSidecarGetsGPUWithGPUOperatorRuntimeConfig(t *testing.T) {
	n := suite.Node(t)
	const (
		vendor   = "k8s.device-plugin.nvidia.com"
		resource = "nvidia.com/gpu-operator"
	)
	gpu := node.GPUs[0]
	node.GenerateCDISpec(t, "/var/run/cdi/"+vendor+"-gpu.json", "--vendor="+vendor)
	node.ConfigureNVIDIARuntime(t,
		`nvidia-container-runtime = { mode = "cdi", runtimes = ["runc"], modes.cdi.default-kind = "management.nvidia.com/gpu" }`)
	n.RunPlugin(t, node.Plugin{
		Resource: resource,
		IDs:      []string{gpu.UUID},
		AllocateResponse: func([]string) *pluginapi.ContainerAllocateResponse {
			return &pluginapi.ContainerAllocateResponse{
				CdiDevices: []*pluginapi.CDIDevice{{Name: vendor + "/gpu=" + gpu.UUID}},
			}
		},
	})

	sidecar := node.Privileged(node.Container("sidecar"))
	sidecar.Image = n.GlibcImage(t)
	pod := node.Pod("operator", node.GuardedNVIDIA, node.WithDevices(node.Container("runner"), resource, 1), sidecar)
	in := n.RunPod(t, pod).In["sidecar"]
	assert.Equal(t, fencetest.SMIListing(gpu.UUID), node.Must(t, in, "nvidia-smi", "-L"))
}
