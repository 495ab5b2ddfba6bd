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

type answer = pluginapi.ContainerAllocateResponse

// runWith runs a pod whose "main" has devices of the plugin, beside a privileged
// "sidecar" and a container "none", which have no limit.
func runWith(t *testing.T, n *node.Node, runtime node.Runtime, plugin node.Plugin, count int) map[string]node.Exec {
	t.Helper()
	n.RunPlugin(t, plugin)
	containers := []corev1.Container{node.WithDevices(node.Container("main"), plugin.Resource, count), node.Privileged(node.Container("sidecar")), node.Container("none")}
	for i := range containers {
		containers[i].Image = n.GlibcImage(t)
	}
	return n.RunPod(t, node.Pod(strings.TrimPrefix(plugin.Resource, "nvidia.com/"), runtime, containers...)).In
}

func assertDriverOnce(t *testing.T, in node.Exec) {
	t.Helper()
	assert.Equal(t, 1, strings.Count(node.Must(t, in, "cat", "/proc/self/mounts"), " /usr/lib64/libcuda.so."), "mounts of the driver")
}

func TestListStrategies(t *testing.T) {
	n := suite.Node(t)
	const vendor = "k8s.device-plugin.nvidia.com"
	gpu, channel := node.GPUs[1], node.Channel(1)
	node.GenerateCDISpec(t, "/var/run/cdi/"+vendor+"-gpu.json", "--vendor="+vendor)
	node.GenerateCDISpec(t, "/var/run/cdi/"+vendor+"-imex.json", "--vendor="+vendor, "--mode=imex", "--class=imex-channel")
	names := []string{vendor + "/gpu=" + gpu.UUID, vendor + "/imex-channel=1"}
	const requests = "/var/run/nvidia-container-devices"

	for strategy, response := range map[string]*answer{
		// With the index as the ID, kubelet still records the UUID.
		"envvar": {Envs: map[string]string{"NVIDIA_VISIBLE_DEVICES": "1", "NVIDIA_IMEX_CHANNELS": "1"}},
		"volume-mounts": {
			Envs:   map[string]string{"NVIDIA_VISIBLE_DEVICES": requests},
			Mounts: []*pluginapi.Mount{{HostPath: "/dev/null", ContainerPath: requests + "/" + gpu.UUID}, {HostPath: "/dev/null", ContainerPath: requests + "/imex/1"}},
		},
		"cdi-annotations": {Annotations: map[string]string{"cdi.k8s.io/nvidia-device-plugin_1": strings.Join(names, ",")}},
		"cdi-cri":         {CdiDevices: []*pluginapi.CDIDevice{{Name: names[0]}, {Name: names[1]}}},
	} {
		for _, runtime := range []node.Runtime{node.Guarded, node.GuardedNVIDIA} {
			t.Run(strategy+" on "+string(runtime), func(t *testing.T) {
				plugin := node.Plugin{Resource: fmt.Sprint("nvidia.com/gpu-", strategy, "-", runtime), IDs: []string{gpu.UUID}, Answer: func([]string) *answer { return response }}
				in := runWith(t, n, runtime, plugin, 1)
				for _, name := range []string{"main", "sidecar"} {
					fencetest.AssertExactly(t, in[name], fencetest.Guarded(), append(fencetest.Nodes(gpu), channel))
					assert.Equal(t, fencetest.Listing(gpu.UUID), node.Must(t, in[name], "nvidia-smi", "-L"))
					assert.Equal(t, gpu.BusID+"\n", node.Must(t, in[name], "ls", inventory.ProcDir))
					assertDriverOnce(t, in[name])
				}
				fencetest.AssertExactly(t, in["none"], fencetest.Guarded(), nil)
			})
		}
	}
}

func TestTimeSlicing(t *testing.T) {
	n := suite.Node(t)
	gpu := node.GPUs[2]
	plugin := node.Plugin{Resource: "nvidia.com/gpu.shared", IDs: []string{gpu.UUID + "::0", gpu.UUID + "::1", gpu.UUID + "::2"}}
	first := runWith(t, n, node.Guarded, plugin, 2)["main"]
	second := n.RunPod(t, node.Pod("second", node.Guarded, node.WithDevices(node.Privileged(node.Container("main")), plugin.Resource, 1))).In["main"]
	for _, in := range []node.Exec{first, second} {
		fencetest.AssertExactly(t, in, fencetest.Guarded(), fencetest.Nodes(gpu))
		assert.Equal(t, gpu.UUID+"\n", node.Must(t, in, "sh", "-c", "echo $NVIDIA_VISIBLE_DEVICES"))
	}
}

// runDocker runs a CI pod whose runner has a device of the plugin, and returns its "docker run".
func runDocker(t *testing.T, n *node.Node, plugin node.Plugin) (map[string]node.Exec, func(...string) node.Exec) {
	t.Helper()
	n.RunPlugin(t, plugin)
	var docker fencetest.DockerPod
	docker.Sidecar = true
	pod := docker.Pod(t, n, "docker")
	pod.Spec.Containers[0] = node.WithDevices(pod.Spec.Containers[0], plugin.Resource, 1)
	in := n.RunPod(t, pod).In
	return in, fencetest.Docker(t, in["runner"])
}

func TestMPSReachesNestedContainers(t *testing.T) {
	n := suite.Node(t)
	gpu := node.GPUs[3]
	const root, pipes = "/run/nvidia/mps", "/nvidia.com/gpu.mps/pipe"
	require.NoError(t, node.WriteFile(root+pipes+"/control", "pipe\n"))
	require.NoError(t, node.WriteFile(root+"/shm/segment", "memory\n"))
	t.Cleanup(func() { require.NoError(t, os.RemoveAll(root)) })
	in, run := runDocker(t, n, node.Plugin{Resource: "nvidia.com/gpu.mps", IDs: []string{gpu.UUID + "::0"}, Answer: func([]string) *answer {
		return &answer{
			Envs:   map[string]string{"NVIDIA_VISIBLE_DEVICES": gpu.UUID, "CUDA_MPS_PIPE_DIRECTORY": "/mps" + pipes},
			Mounts: []*pluginapi.Mount{{HostPath: root + pipes, ContainerPath: "/mps" + pipes}, {HostPath: root + "/shm", ContainerPath: "/dev/shm"}},
		}
	}})
	for name, client := range map[string]node.Exec{"runner": in["runner"], "dockerd": in["dockerd"], "nested": run("--gpus=all")} {
		const asCUDADoes = "busybox cat ${CUDA_MPS_PIPE_DIRECTORY:-/tmp/nvidia-mps}/control /dev/shm/segment"
		assert.Equal(t, "pipe\nmemory\n", node.Must(t, client, "sh", "-c", asCUDADoes), name)
		assert.Equal(t, fencetest.Listing(gpu.UUID), node.Must(t, client, "nvidia-smi", "-L"), name)
	}
}

func TestAMIGSliceAndNoSibling(t *testing.T) {
	n := suite.Node(t)
	parent := node.GPUs[0]
	made := node.MIGDevice(t, parent, 1, 2, 5)
	own := made[1]
	in, run := runDocker(t, n, node.Plugin{Resource: "nvidia.com/mig-1g.5gb", IDs: []string{own.UUID}})

	guarded, wanted := fencetest.Guarded(made...), fencetest.Nodes(own)
	// As with the toolkit, a slice brings no DRM nodes by itself.
	fencetest.AssertExactly(t, in["runner"], guarded, own.Nodes())
	fencetest.AssertExactly(t, in["dockerd"], guarded, wanted)
	assert.Equal(t, fencetest.Paths(wanted), fencetest.Opened(t, run("--device-cgroup-rule=a *:* rwm"), guarded))

	listing := fencetest.Listing(parent.UUID) + "  MIG 1g.5gb      Device  0: (UUID: " + own.UUID + ")\n"
	assert.Equal(t, listing, node.Must(t, in["runner"], "nvidia-smi", "-L"))
	for _, request := range []string{"all", "1", "device=0:0", "device=" + own.UUID} {
		assert.Equal(t, listing, node.Must(t, run("--gpus="+request), "nvidia-smi", "-L"), request)
	}
	_, err := run("--gpus=device="+made[0].UUID)(t.Context(), "nvidia-smi")
	require.ErrorContains(t, err, "which are: 0 ("+own.UUID+")")
}

func TestGKEsIDs(t *testing.T) {
	n := suite.Node(t)
	made := node.MIGDevice(t, node.GPUs[1], 1, 2)
	for i, c := range []struct {
		id  string
		gpu inventory.GPU
	}{{"nvidia0", node.GPUs[2]}, {"nvidia2/vgpu3", node.GPUs[0]}, {"nvidia3/gi2", made[1]}, {"nvidia3/gi1/vgpu0", made[0]}} {
		t.Run(c.id, func(t *testing.T) {
			in := runWith(t, n, node.Guarded, node.Plugin{Resource: fmt.Sprint("nvidia.com/gpu-gke-", i), IDs: []string{c.id}, Answer: func([]string) *answer {
				response := &answer{Mounts: []*pluginapi.Mount{{HostPath: node.DriverRoot + "/usr", ContainerPath: "/usr/local/nvidia", ReadOnly: true}}}
				for _, path := range slices.Concat(fencetest.Paths(c.gpu.Nodes()), []string{"/dev/nvidiactl", "/dev/nvidia-uvm"}) {
					response.Devices = append(response.Devices, &pluginapi.DeviceSpec{HostPath: path, ContainerPath: path, Permissions: "mrw"})
				}
				return response
			}}, 1)
			fencetest.AssertExactly(t, in["main"], fencetest.Guarded(made...), c.gpu.Nodes())
			fencetest.AssertExactly(t, in["sidecar"], fencetest.Guarded(made...), fencetest.Nodes(c.gpu))
			assert.NotContains(t, node.Must(t, in["main"], "cat", "/proc/self/mounts"), "libcuda", "the plugin brings the driver")
			assert.Contains(t, node.Must(t, in["sidecar"], "nvidia-smi", "-L"), c.gpu.UUID)
		})
	}
}
