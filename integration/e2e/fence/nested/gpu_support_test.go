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

const listKit = `ls /usr/bin/nvidia-c* /etc/cdi/* 2>/dev/null || true`

func privilegedPod(name, image string, gpus int) *corev1.Pod {
	container := node.WithGPUs(node.Privileged(node.Container("main")), gpus)
	container.Image = image
	return node.Pod(name, node.Guarded, container)
}

func TestContainerdTakesTheKitsSpec(t *testing.T) {
	n := suite.Node(t)
	image, ctr := n.ContainerdImage(t), "ctr run --rm --rootfs --device=nvidia.com/gpu="
	pod := privilegedPod("containerd", image, 2)
	pod.Spec.Containers[0].Command = []string{"containerd"}
	in := n.RunPod(t, pod).In["main"]
	require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "containerd", func() error { _, err := in(t.Context(), "ctr", "version"); return err }))
	node.Must(t, in, "sh", "-c", "mkdir /nested && tar -xf /nested.tar -C /nested")

	own := fencetest.UUIDs(fencetest.Allocated(t, in)...)
	for name, wanted := range map[string][]string{"all": own, "1": own[1:], own[0]: own[:1]} {
		assert.Equal(t, fencetest.Listing(wanted...), node.Must(t, in, "sh", "-c", ctr+name+" /nested smi /usr/bin/nvidia-smi -L"), name)
	}
}

func TestTheKitIsMadeFromTheHostsSpecToo(t *testing.T) {
	n := suite.Node(t)
	node.GenerateCDISpec(t, node.CDISpec)
	n.ClearDiskPressureLater(t)
	var docker fencetest.DockerPod
	docker.GPUs = 1
	runner := n.RunPod(t, docker.Pod(t, n, "hosts-spec")).In["runner"]
	assert.NotContains(t, node.Must(t, runner, "ls", "/etc/ld.so.conf.d"), "gpuguard", "the agent's spec")
	assert.Equal(t, fencetest.Listing(fencetest.Allocated(t, runner)[0].UUID), node.Must(t, fencetest.Docker(t, runner)("--gpus=all"), "nvidia-smi", "-L"))
}

func TestAnImageKeepsItsOwnToolkit(t *testing.T) {
	n := suite.Node(t)
	in := n.RunPod(t, privilegedPod("toolkit", n.ToolkitImage(t), 2)).In["main"]
	assert.Empty(t, node.Must(t, in, "sh", "-c", listKit))

	var spec cdi.Spec
	require.NoError(t, json.Unmarshal([]byte(node.Must(t, in, "nvidia-ctk", "cdi", "generate", "--format=json")), &spec))
	var names []string
	for _, device := range spec.Devices {
		names = append(names, device.Name)
	}
	own := fencetest.Allocated(t, in)
	assert.ElementsMatch(t, append(fencetest.UUIDs(own...), "0", "1", "all"), names, "what the toolkit learns from NVML")
	assert.Equal(t, inventory.BusIDs(own), strings.Fields(node.Must(t, in, "ls", inventory.ProcDir)))
}

func TestWhoGetsTheKit(t *testing.T) {
	n := suite.Node(t)
	whole := []string{"/etc/cdi/nvidia.yaml", "/usr/bin/nvidia-cdi-hook", "/usr/bin/nvidia-container-runtime-hook"}
	hostsDir := t.TempDir()
	for name, c := range map[string]struct {
		change func(*corev1.Pod)
		want   []string
	}{
		"read-only-root": {func(p *corev1.Pod) { p.Spec.Containers[0].SecurityContext.ReadOnlyRootFilesystem = new(true) }, whole},
		"off":            {func(p *corev1.Pod) { p.Annotations["gpuguard.io/nested"] = "off" }, nil},
		"unprivileged":   {func(p *corev1.Pod) { p.Spec.Containers[0].SecurityContext = nil }, nil},
		"volume-on-libexec": {func(p *corev1.Pod) {
			node.Mount(p, "/usr/libexec", corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: hostsDir}})
		}, nil},
		"volume-on-cdi": {func(p *corev1.Pod) {
			node.Mount(p, "/etc/cdi", corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: hostsDir}})
		}, whole[2:]},
	} {
		t.Run(name, func(t *testing.T) {
			pod := privilegedPod(name, n.GlibcImage(t), 1)
			c.change(pod)
			in := n.RunPod(t, pod).In["main"]
			assert.ElementsMatch(t, c.want, strings.Fields(node.Must(t, in, "sh", "-c", listKit)))
			own := fencetest.Allocated(t, in)
			fencetest.AssertExactly(t, in, fencetest.Guarded(), fencetest.Nodes(own...))
			assert.Equal(t, fencetest.Listing(own[0].UUID), node.Must(t, in, "nvidia-smi", "-L"))
		})
	}
	written, err := os.ReadDir(hostsDir)
	require.NoError(t, err)
	assert.Empty(t, written)
}
