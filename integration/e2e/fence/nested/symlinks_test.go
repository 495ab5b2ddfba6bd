package nested

import (
	"context"
	"fmt"
	"strings"
	"testing"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/gpuguard/gpuguard/integration/fencetest"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/integration/registry"
)

// outside is a directory of the host, or of dockerd's container, that no hook may touch.
const outside = "/run/outside"

const (
	makeOutside = "mkdir -p " + outside + "/dir && echo precious >" + outside + "/file"
	listOutside = "cd " + outside + " && busybox find . | busybox sort && busybox cat file"
	untouched   = ".\n./dir\n./file\nprecious\n"
)

// links lead each path that a hook writes to out of the root, if they are
// followed from outside it. The prefix says how.
func links(prefix string) map[string]string {
	dir, file := prefix+outside+"/dir", prefix+outside+"/file"
	return map[string]string{
		"etc/ld.so.cache": file, "etc/ld.so.conf.d": dir, "etc/cdi": dir,
		"usr/lib64": dir + "/lib", "usr/bin": dir + "/bin",
	}
}

var prefixes = map[string]string{"absolute": "", "climbing": strings.Repeat("/..", 20)[1:]}

func TestAnImagesLinksDoNotLeadTheHooksToTheHost(t *testing.T) {
	n := suite.Node(t)
	node.Must(t, node.Run, "sh", "-c", makeOutside)
	for name, prefix := range prefixes {
		t.Run(name, func(t *testing.T) {
			files, err := node.GlibcFiles()
			require.NoError(t, err)
			for path, target := range links(prefix) {
				files = append(files, registry.File{Name: path, Link: target})
			}
			in := runImage(t, n, name, files, func(pod *corev1.Pod) {
				// A hook that inherited these would crash, or load what the image has.
				pod.Spec.Containers[0].Env = []corev1.EnvVar{{Name: "GOMEMLIMIT", Value: "nonsense"}}
				pod.Spec.Containers[0].Command = []string{"sleep", "1000"}
			})
			assert.Equal(t, untouched, node.Must(t, node.Run, "sh", "-c", listOutside))
			// The container follows the same links, inside its root.
			assert.Equal(t, fencetest.Listing(fencetest.Allocated(t, in)[0].UUID), node.Must(t, in, "nvidia-smi", "-L"))
			node.Must(t, in, "test", "-f", "/etc/cdi/nvidia.yaml")
		})
	}
}

func TestAnImagesLinksDoNotLeadTheHooksIntoAVolume(t *testing.T) {
	n := suite.Node(t)
	node.Must(t, node.Run, "sh", "-c", makeOutside)
	files := []registry.File{{Name: "etc/ld.so.cache", Link: "/volume/file"}, {Name: "etc/ld.so.conf.d", Link: "/volume/dir"}, {Name: "etc/cdi", Link: "/volume/new"}}
	runImage(t, n, "volume", files, func(pod *corev1.Pod) {
		node.Mount(pod, "/volume", corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: outside}})
	})
	assert.Equal(t, untouched, node.Must(t, node.Run, "sh", "-c", listOutside))
}

// While the hooks run, the root of the container's first process is still the host's.
func TestALinkThroughProcfsDoesNotLeadToTheHost(t *testing.T) {
	n := suite.Node(t)
	node.Must(t, node.Run, "sh", "-c", makeOutside)
	const host = "/proc/1/root" + outside
	runImage(t, n, "procfs", []registry.File{{Name: "etc/ld.so.cache", Link: host + "/file"}, {Name: "etc/ld.so.conf.d", Link: host + "/dir"}, {Name: "etc/cdi", Link: host + "/dir"}}, func(*corev1.Pod) {})
	assert.Equal(t, untouched, node.Must(t, node.Run, "sh", "-c", listOutside))
}

func runImage(t *testing.T, n *node.Node, name string, files []registry.File, change func(*corev1.Pod)) node.Exec {
	t.Helper()
	layer, err := registry.NewLayer(ocispec.MediaTypeImageLayer, files...)
	require.NoError(t, err)
	require.NoError(t, n.PushImage(name, layer))
	pod := privilegedPod(name, node.Image(name), 1)
	pod.Spec.TerminationGracePeriodSeconds = new(int64(1))
	change(pod)
	return n.RunPod(t, pod).In["main"]
}

func TestANestedImagesLinksDoNotLeadThePrestartHookOut(t *testing.T) {
	n := suite.Node(t)
	var docker fencetest.DockerPod
	docker.GPUs = 1
	runner := n.RunPod(t, docker.Pod(t, n, "nested-links")).In["runner"]
	fencetest.Docker(t, runner)
	node.Must(t, runner, "sh", "-c", makeOutside)
	for name, prefix := range prefixes {
		steps := []string{"mkdir -p /tmp/$0/etc /tmp/$0/usr", "cd /tmp/$0", "tar -xf /nested.tar"}
		for path, target := range links(prefix) {
			steps = append(steps, fmt.Sprintf("ln -s %s %s", target, path))
		}
		node.Must(t, runner, "sh", "-c", strings.Join(append(steps, "tar -c . | docker import - $0"), " && "), name)
		nested := func(ctx context.Context, command ...string) (string, error) {
			// The image's own wish comes before dockerd's, and counts for nothing.
			return runner(ctx, append([]string{"docker", "run", "--rm", "--network=none", "--env=NVIDIA_VISIBLE_DEVICES=elsewhere", "--gpus=all", name}, command...)...)
		}
		assert.Equal(t, fencetest.Listing(fencetest.Allocated(t, runner)[0].UUID), node.Must(t, nested, "nvidia-smi", "-L"))
		assert.Equal(t, untouched, node.Must(t, runner, "sh", "-c", listOutside))
	}
}
