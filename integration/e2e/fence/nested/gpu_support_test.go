package nested

import (
	"encoding/json"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	cdi "tags.cncf.io/container-device-interface/specs-go"

	"github.com/gpuguard/gpuguard/integration/fencetest"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

// listGPUSupportFiles lists the links to the hooks and to the CDI spec that gpuguard adds to a privileged container.
// A nested container runtime uses them to give GPUs to its own containers.
const listGPUSupportFiles = `ls /usr/bin/nvidia-c* /etc/cdi/* 2>/dev/null || true`

func privilegedPod(name, image string, gpus int) *corev1.Pod {
	container := node.WithGPUs(node.Privileged(node.Container("main")), gpus)
	container.Image = image
	return node.Pod(name, node.Guarded, container)
}

func hostPathVolume(path string) corev1.VolumeSource {
	return corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: path}}
}

func TestNestedContainerdUsesInjectedCDISpec(t *testing.T) {
	n := suite.Node(t)
	pod := privilegedPod("containerd", n.ContainerdImage(t), 2)
	pod.Spec.Containers[0].Command = []string{"containerd"}
	in := n.RunPod(t, pod).In["main"]
	require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "the nested containerd to start", func() error {
		_, err := in(t.Context(), "ctr", "version")
		return err
	}))
	node.Must(t, in, "sh", "-c", "mkdir /nested && tar -xf /nested.tar -C /nested")

	uuids := fencetest.UUIDs(fencetest.Allocated(t, in)...)
	wantByDevice := map[string][]string{
		"all":    uuids,
		"1":      uuids[1:],
		uuids[0]: uuids[:1],
	}
	for device, want := range wantByDevice {
		command := "ctr run --rm --rootfs --device=nvidia.com/gpu=" + device + " /nested smi /usr/bin/nvidia-smi -L"
		assert.Equal(t, fencetest.SMIListing(want...), node.Must(t, in, "sh", "-c", command), device)
	}
}

func TestDockerGPUSupportWorksWithHostCDISpec(t *testing.T) {
	n := suite.Node(t)
	node.GenerateCDISpec(t, node.CDISpec)
	n.ClearDiskPressureLater(t)
	var docker fencetest.DockerPod
	docker.GPUs = 1
	runner := n.RunPod(t, docker.Pod(t, n, "hosts-spec")).In["runner"]
	assert.NotContains(t, node.Must(t, runner, "ls", "/etc/ld.so.conf.d"), "gpuguard", "the agent's CDI spec must not be used")

	want := fencetest.SMIListing(fencetest.Allocated(t, runner)[0].UUID)
	dockerRun := fencetest.Docker(t, runner)
	assert.Equal(t, want, node.Must(t, dockerRun("--gpus=all"), "nvidia-smi", "-L"))
}

func TestImageKeepsItsOwnNVIDIAToolkit(t *testing.T) {
	n := suite.Node(t)
	in := n.RunPod(t, privilegedPod("toolkit", n.ToolkitImage(t), 2)).In["main"]
	assert.Empty(t, node.Must(t, in, "sh", "-c", listGPUSupportFiles))

	generated := node.Must(t, in, "nvidia-ctk", "cdi", "generate", "--format=json")
	var spec cdi.Spec
	require.NoError(t, json.Unmarshal([]byte(generated), &spec))
	var names []string
	for _, device := range spec.Devices {
		names = append(names, device.Name)
	}

	allocated := fencetest.Allocated(t, in)
	wantNames := append(fencetest.UUIDs(allocated...), "0", "1", "all")
	assert.ElementsMatch(t, wantNames, names, "the toolkit must find only the pod's GPUs in NVML")
	assert.Equal(t, inventory.BusIDs(allocated), strings.Fields(node.Must(t, in, "ls", inventory.ProcDir)))
}

func TestDockerGPUSupportDependsOnPodSpec(t *testing.T) {
	n := suite.Node(t)
	const prestartHook = "/usr/bin/nvidia-container-runtime-hook"
	hostDir := t.TempDir()
	tests := map[string]struct {
		editPod   func(*corev1.Pod)
		wantFiles []string
	}{
		"read-only-root": {
			editPod:   func(pod *corev1.Pod) { pod.Spec.Containers[0].SecurityContext.ReadOnlyRootFilesystem = new(true) },
			wantFiles: []string{"/etc/cdi/nvidia.yaml", "/usr/bin/nvidia-cdi-hook", prestartHook},
		},
		"off": {
			editPod: func(pod *corev1.Pod) { pod.Annotations["gpuguard.io/nested"] = "off" },
		},
		"unprivileged": {
			editPod: func(pod *corev1.Pod) { pod.Spec.Containers[0].SecurityContext = nil },
		},
		"volume-on-libexec": {
			editPod: func(pod *corev1.Pod) { node.Mount(pod, "/usr/libexec", hostPathVolume(hostDir)) },
		},
		"volume-on-cdi": {
			editPod:   func(pod *corev1.Pod) { node.Mount(pod, "/etc/cdi", hostPathVolume(hostDir)) },
			wantFiles: []string{prestartHook},
		},
	}
	for name, tc := range tests {
		t.Run(name, func(t *testing.T) {
			pod := privilegedPod(name, n.GlibcImage(t), 1)
			tc.editPod(pod)
			in := n.RunPod(t, pod).In["main"]
			assert.ElementsMatch(t, tc.wantFiles, strings.Fields(node.Must(t, in, "sh", "-c", listGPUSupportFiles)))

			allocated := fencetest.Allocated(t, in)
			fencetest.AssertExactly(t, in, fencetest.FencedNodes(), fencetest.Nodes(allocated...))
			assert.Equal(t, fencetest.SMIListing(allocated[0].UUID), node.Must(t, in, "nvidia-smi", "-L"))
		})
	}

	written, err := os.ReadDir(hostDir)
	require.NoError(t, err)
	assert.Empty(t, written, "nothing may be written into a volume")
}
