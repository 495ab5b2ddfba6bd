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

func TestAPodsOwnRequestsGainNothingFromNVIDIAsRuntime(t *testing.T) {
	n := suite.Node(t)
	node.Toolkit(t, "nvidia-container-runtime")
	run := func(runtime node.Runtime) map[string]node.Exec {
		with := func(c corev1.Container, pairs ...string) corev1.Container {
			for i := 0; i < len(pairs); i += 2 {
				c.Env = append(c.Env, corev1.EnvVar{Name: pairs[i], Value: pairs[i+1]})
			}
			return c
		}
		byMount := node.Container("mount")
		byMount.VolumeMounts = []corev1.VolumeMount{{Name: "null", MountPath: "/var/run/nvidia-container-devices/all"}}
		pod := node.Pod("greedy-"+string(runtime), runtime,
			with(node.WithGPUs(node.Container("more"), 1), "NVIDIA_VISIBLE_DEVICES", "all", "NVIDIA_IMEX_CHANNELS", "0"),
			with(node.Container("variable"), "NVIDIA_VISIBLE_DEVICES", "all"),
			with(node.Container("old-image"), "CUDA_VERSION", "9.0"),
			with(node.Privileged(node.Container("privileged")), "NVIDIA_VISIBLE_DEVICES", "all", "NVIDIA_MIG_CONFIG_DEVICES", "all"),
			byMount)
		pod.Spec.Volumes = []corev1.Volume{{Name: "null", VolumeSource: corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: "/dev/null"}}}}
		return n.RunPod(t, pod).In
	}
	for name, in := range run(node.StockNVIDIA) {
		require.Subset(t, fencetest.Opened(t, in, fencetest.Guarded()), fencetest.Paths(fencetest.Nodes(node.GPUs...)), "the fault, in %s on the stock shim", name)
	}
	in := run(node.GuardedNVIDIA)
	own := fencetest.Nodes(fencetest.Allocated(t, in["more"])...)
	for name, wanted := range map[string][]inventory.DeviceNode{"more": own, "privileged": own, "variable": nil, "old-image": nil, "mount": nil} {
		t.Run(name, func(t *testing.T) { fencetest.AssertExactly(t, in[name], fencetest.Guarded(), wanted) })
	}
}

func TestNestedDockerOverNVIDIAsRuntime(t *testing.T) {
	n := suite.Node(t)
	node.Toolkit(t, "nvidia-container-runtime")
	var docker fencetest.DockerPod
	docker.GPUs, docker.Sidecar = 2, true
	pod := docker.Pod(t, n, "chained")
	pod.Spec.RuntimeClassName = new(string(node.GuardedNVIDIA))
	runner := n.RunPod(t, pod).In["runner"]
	own, run := fencetest.Listing(fencetest.UUIDs(fencetest.Allocated(t, runner)...)...), fencetest.Docker(t, runner)
	// The runtime has changed the variable that the runner's first process has.
	assert.Contains(t, node.Must(t, runner, "cat", "/proc/1/environ"), "NVIDIA_VISIBLE_DEVICES=void\x00")
	for _, request := range []string{"all", "device=void"} {
		assert.Equal(t, own, node.Must(t, run("--gpus="+request), "nvidia-smi", "-L"), request)
	}
}

// The GPU Operator has the plugin use CDI, and leaves its runtime no name for a GPU.
func TestASidecarUnderTheOperatorsRuntime(t *testing.T) {
	n := suite.Node(t)
	const vendor, resource = "k8s.device-plugin.nvidia.com", "nvidia.com/gpu-operator"
	gpu := node.GPUs[0]
	node.GenerateCDISpec(t, "/var/run/cdi/"+vendor+"-gpu.json", "--vendor="+vendor)
	node.ConfigureNVIDIARuntime(t, `nvidia-container-runtime = { mode = "cdi", runtimes = ["runc"], modes.cdi.default-kind = "management.nvidia.com/gpu" }`)
	n.RunPlugin(t, node.Plugin{Resource: resource, IDs: []string{gpu.UUID}, Answer: func([]string) *pluginapi.ContainerAllocateResponse {
		return &pluginapi.ContainerAllocateResponse{CdiDevices: []*pluginapi.CDIDevice{{Name: vendor + "/gpu=" + gpu.UUID}}}
	}})
	sidecar := node.Privileged(node.Container("sidecar"))
	sidecar.Image = n.GlibcImage(t)
	pod := node.Pod("operator", node.GuardedNVIDIA, node.WithDevices(node.Container("runner"), resource, 1), sidecar)
	assert.Equal(t, fencetest.Listing(gpu.UUID), node.Must(t, n.RunPod(t, pod).In["sidecar"], "nvidia-smi", "-L"))
}
