package allocation

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/gpuguard/gpuguard/integration/fencetest"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

type allocateResponse = pluginapi.ContainerAllocateResponse

// runPodWithPlugin starts a device plugin and a pod with three containers. The container "main" has count devices
// of the plugin. The privileged container "sidecar" and the unprivileged container "none" request no devices.
func runPodWithPlugin(t *testing.T, n *node.Node, runtime node.Runtime, plugin node.Plugin, count int) map[string]node.Exec {
	t.Helper()
	n.RunPlugin(t, plugin)
	containers := []corev1.Container{
		node.WithDevices(node.Container("main"), plugin.Resource, count),
		node.Privileged(node.Container("sidecar")),
		node.Container("none"),
	}
	for i := range containers {
		containers[i].Image = n.GlibcImage(t)
	}
	podName := strings.TrimPrefix(plugin.Resource, "nvidia.com/")
	return n.RunPod(t, node.Pod(podName, runtime, containers...)).In
}

func assertDriverMountedOnce(t *testing.T, in node.Exec) {
	t.Helper()
	mounts := node.Must(t, in, "cat", "/proc/self/mounts")
	assert.Equal(t, 1, strings.Count(mounts, " /usr/lib64/libcuda.so."), "libcuda must be mounted exactly once")
}

func TestDeviceListStrategies(t *testing.T) {
	n := suite.Node(t)
	const (
		vendor      = "k8s.device-plugin.nvidia.com"
		requestsDir = "/var/run/nvidia-container-devices"
	)
	gpu := node.GPUs[1]
	channel := node.Channel(1)
	node.GenerateCDISpec(t, "/var/run/cdi/"+vendor+"-gpu.json", "--vendor="+vendor)
	node.GenerateCDISpec(t, "/var/run/cdi/"+vendor+"-imex.json", "--vendor="+vendor, "--mode=imex", "--class=imex-channel")
	cdiNames := []string{vendor + "/gpu=" + gpu.UUID, vendor + "/imex-channel=1"}

	responseByStrategy := map[string]*allocateResponse{
		// The plugin names the GPU by its index here. Kubelet still records the UUID.
		"envvar": {
			Envs: map[string]string{"NVIDIA_VISIBLE_DEVICES": "1", "NVIDIA_IMEX_CHANNELS": "1"},
		},
		"volume-mounts": {
			Envs: map[string]string{"NVIDIA_VISIBLE_DEVICES": requestsDir},
			Mounts: []*pluginapi.Mount{
				{HostPath: "/dev/null", ContainerPath: requestsDir + "/" + gpu.UUID},
				{HostPath: "/dev/null", ContainerPath: requestsDir + "/imex/1"},
			},
		},
		"cdi-annotations": {
			Annotations: map[string]string{"cdi.k8s.io/nvidia-device-plugin_1": strings.Join(cdiNames, ",")},
		},
		"cdi-cri": {
			CdiDevices: []*pluginapi.CDIDevice{{Name: cdiNames[0]}, {Name: cdiNames[1]}},
		},
	}
	for strategy, response := range responseByStrategy {
		for _, runtime := range []node.Runtime{node.Guarded, node.GuardedNVIDIA} {
			t.Run(strategy+" on "+string(runtime), func(t *testing.T) {
				plugin := node.Plugin{
					Resource:         fmt.Sprint("nvidia.com/gpu-", strategy, "-", runtime),
					IDs:              []string{gpu.UUID},
					AllocateResponse: func([]string) *allocateResponse { return response },
				}
				in := runPodWithPlugin(t, n, runtime, plugin, 1)
				for _, name := range []string{"main", "sidecar"} {
					fencetest.AssertExactly(t, in[name], fencetest.FencedNodes(), append(fencetest.Nodes(gpu), channel))
					assert.Equal(t, fencetest.SMIListing(gpu.UUID), node.Must(t, in[name], "nvidia-smi", "-L"))
					assert.Equal(t, gpu.BusID+"\n", node.Must(t, in[name], "ls", inventory.ProcDir))
					assertDriverMountedOnce(t, in[name])
				}
				fencetest.AssertExactly(t, in["none"], fencetest.FencedNodes(), nil)
			})
		}
	}
}

func TestTimeSlicing(t *testing.T) {
	n := suite.Node(t)
	gpu := node.GPUs[2]
	plugin := node.Plugin{
		Resource: "nvidia.com/gpu.shared",
		IDs:      []string{gpu.UUID + "::0", gpu.UUID + "::1", gpu.UUID + "::2"},
	}
	first := runPodWithPlugin(t, n, node.Guarded, plugin, 2)["main"]
	container := node.WithDevices(node.Privileged(node.Container("main")), plugin.Resource, 1)
	second := n.RunPod(t, node.Pod("second", node.Guarded, container)).In["main"]

	for _, in := range []node.Exec{first, second} {
		fencetest.AssertExactly(t, in, fencetest.FencedNodes(), fencetest.Nodes(gpu))
		assert.Equal(t, gpu.UUID+"\n", node.Must(t, in, "sh", "-c", "echo $NVIDIA_VISIBLE_DEVICES"))
	}
}

// runDockerPod starts a device plugin and a CI pod whose runner has one device of the plugin. It returns an Exec for
// each container of the pod, and a function that returns an Exec for "docker run" with the given flags.
func runDockerPod(t *testing.T, n *node.Node, plugin node.Plugin) (map[string]node.Exec, func(...string) node.Exec) {
	t.Helper()
	n.RunPlugin(t, plugin)
	var docker fencetest.DockerPod
	docker.Sidecar = true
	pod := docker.Pod(t, n, "docker")
	pod.Spec.Containers[0] = node.WithDevices(pod.Spec.Containers[0], plugin.Resource, 1)
	in := n.RunPod(t, pod).In
	return in, fencetest.Docker(t, in["runner"])
}

func TestMPSIsAvailableInNestedContainers(t *testing.T) {
	n := suite.Node(t)
	gpu := node.GPUs[3]
	const (
		mpsRoot = "/run/nvidia/mps"
		pipeDir = "/nvidia.com/gpu.mps/pipe"
	)
	require.NoError(t, node.WriteFile(mpsRoot+pipeDir+"/control", "pipe\n"))
	require.NoError(t, node.WriteFile(mpsRoot+"/shm/segment", "memory\n"))
	t.Cleanup(func() { require.NoError(t, os.RemoveAll(mpsRoot)) })

	in, dockerRun := runDockerPod(t, n, node.Plugin{
		Resource: "nvidia.com/gpu.mps",
		IDs:      []string{gpu.UUID + "::0"},
		AllocateResponse: func([]string) *allocateResponse {
			return &allocateResponse{
				Envs: map[string]string{"NVIDIA_VISIBLE_DEVICES": gpu.UUID, "CUDA_MPS_PIPE_DIRECTORY": "/mps" + pipeDir},
				Mounts: []*pluginapi.Mount{
					{HostPath: mpsRoot + pipeDir, ContainerPath: "/mps" + pipeDir},
					{HostPath: mpsRoot + "/shm", ContainerPath: "/dev/shm"},
				},
			}
		},
	})

	// This command looks for the MPS pipe and shared memory in the same places as CUDA.
	const readMPSFiles = "busybox cat ${CUDA_MPS_PIPE_DIRECTORY:-/tmp/nvidia-mps}/control /dev/shm/segment"
	clients := map[string]node.Exec{
		"runner":  in["runner"],
		"dockerd": in["dockerd"],
		"nested":  dockerRun("--gpus=all"),
	}
	for name, client := range clients {
		assert.Equal(t, "pipe\nmemory\n", node.Must(t, client, "sh", "-c", readMPSFiles), name)
		assert.Equal(t, fencetest.SMIListing(gpu.UUID), node.Must(t, client, "nvidia-smi", "-L"), name)
	}
}

func TestPodGetsOnlyItsOwnMIGDevice(t *testing.T) {
	n := suite.Node(t)
	parent := node.GPUs[0]
	migDevices := node.CreateMIGDevices(t, parent, 1, 2, 5)
	sibling := migDevices[0]
	allocated := migDevices[1]
	in, dockerRun := runDockerPod(t, n, node.Plugin{Resource: "nvidia.com/mig-1g.5gb", IDs: []string{allocated.UUID}})

	guarded := fencetest.FencedNodes(migDevices...)
	nodesWithDRM := fencetest.Nodes(allocated)
	// As with NVIDIA's toolkit, an unprivileged container gets no DRM nodes with a MIG device.
	fencetest.AssertExactly(t, in["runner"], guarded, allocated.Nodes())
	fencetest.AssertExactly(t, in["dockerd"], guarded, nodesWithDRM)
	assert.Equal(t, fencetest.Paths(nodesWithDRM), fencetest.Opened(t, dockerRun("--device-cgroup-rule=a *:* rwm"), guarded))

	listing := fencetest.SMIListing(parent.UUID) + "  MIG 1g.5gb      Device  0: (UUID: " + allocated.UUID + ")\n"
	assert.Equal(t, listing, node.Must(t, in["runner"], "nvidia-smi", "-L"))
	for _, request := range []string{"all", "1", "device=0:0", "device=" + allocated.UUID} {
		assert.Equal(t, listing, node.Must(t, dockerRun("--gpus="+request), "nvidia-smi", "-L"), request)
	}

	withSibling := dockerRun("--gpus=device=" + sibling.UUID)
	_, err := withSibling(t.Context(), "nvidia-smi")
	require.ErrorContains(t, err, "which are: 0 ("+allocated.UUID+")")
}

// gkeResponse returns the response of GKE's device plugin for a GPU: a mount of the driver, and the device nodes.
func gkeResponse(gpu inventory.GPU) *allocateResponse {
	response := &allocateResponse{
		Mounts: []*pluginapi.Mount{{HostPath: node.DriverRoot + "/usr", ContainerPath: "/usr/local/nvidia", ReadOnly: true}},
	}
	for _, path := range slices.Concat(fencetest.Paths(gpu.Nodes()), []string{"/dev/nvidiactl", "/dev/nvidia-uvm"}) {
		device := &pluginapi.DeviceSpec{HostPath: path, ContainerPath: path, Permissions: "mrw"}
		response.Devices = append(response.Devices, device)
	}
	return response
}

func TestGKEDeviceIDs(t *testing.T) {
	n := suite.Node(t)
	migDevices := node.CreateMIGDevices(t, node.GPUs[1], 1, 2)
	tests := []struct {
		id  string
		gpu inventory.GPU
	}{
		{id: "nvidia0", gpu: node.GPUs[2]},
		{id: "nvidia2/vgpu3", gpu: node.GPUs[0]},
		{id: "nvidia3/gi2", gpu: migDevices[1]},
		{id: "nvidia3/gi1/vgpu0", gpu: migDevices[0]},
	}
	for i, tc := range tests {
		t.Run(tc.id, func(t *testing.T) {
			plugin := node.Plugin{
				Resource:         fmt.Sprint("nvidia.com/gpu-gke-", i),
				IDs:              []string{tc.id},
				AllocateResponse: func([]string) *allocateResponse { return gkeResponse(tc.gpu) },
			}
			in := runPodWithPlugin(t, n, node.Guarded, plugin, 1)
			fencetest.AssertExactly(t, in["main"], fencetest.FencedNodes(migDevices...), tc.gpu.Nodes())
			fencetest.AssertExactly(t, in["sidecar"], fencetest.FencedNodes(migDevices...), fencetest.Nodes(tc.gpu))
			assert.NotContains(t, node.Must(t, in["main"], "cat", "/proc/self/mounts"), "libcuda",
				"gpuguard must not mount a driver that the device plugin has already mounted")
			assert.Contains(t, node.Must(t, in["sidecar"], "nvidia-smi", "-L"), tc.gpu.UUID)
		})
	}
}
