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

// outsideDir is a directory on the host, or in dockerd's container, that no hook may change.
const outsideDir = "/run/outside"

const (
	createOutsideDir = "mkdir -p " + outsideDir + "/dir && echo precious >" + outsideDir + "/file"
	listOutsideDir   = "cd " + outsideDir + " && busybox find . | busybox sort && busybox cat file"
	// unchangedListing is the output of listOutsideDir as long as nothing has changed the directory.
	unchangedListing = ".\n./dir\n./file\nprecious\n"
)

// escapingLinks maps each path that a hook writes to a symlink target in outsideDir. A process that resolves the
// symlinks from outside the container's root would write there. The prefix is a value of linkPrefixes.
func escapingLinks(prefix string) map[string]string {
	dir := prefix + outsideDir + "/dir"
	file := prefix + outsideDir + "/file"
	return map[string]string{
		"etc/ld.so.cache":  file,
		"etc/ld.so.conf.d": dir,
		"etc/cdi":          dir,
		"usr/lib64":        dir + "/lib",
		"usr/bin":          dir + "/bin",
	}
}

// linkPrefixes has the two ways in which a symlink can leave a root: an absolute target, and a chain of "..".
var linkPrefixes = map[string]string{
	"absolute": "",
	"climbing": strings.Repeat("/..", 20)[1:],
}

func TestHooksDoNotFollowImageSymlinksToHost(t *testing.T) {
	n := suite.Node(t)
	node.Must(t, node.Run, "sh", "-c", createOutsideDir)
	for name, prefix := range linkPrefixes {
		t.Run(name, func(t *testing.T) {
			files, err := node.GlibcFiles()
			require.NoError(t, err)
			for path, target := range escapingLinks(prefix) {
				files = append(files, registry.File{Name: path, Link: target})
			}
			in := runImage(t, n, name, files, func(pod *corev1.Pod) {
				// A hook that inherited the container's environment would crash on this value. Other variables
				// could make it load files from the image.
				pod.Spec.Containers[0].Env = []corev1.EnvVar{{Name: "GOMEMLIMIT", Value: "nonsense"}}
				pod.Spec.Containers[0].Command = []string{"sleep", "1000"}
			})
			assert.Equal(t, unchangedListing, node.Must(t, node.Run, "sh", "-c", listOutsideDir))

			// The container resolves the same symlinks inside its root, and finds the files there.
			assert.Equal(t, fencetest.SMIListing(fencetest.Allocated(t, in)[0].UUID), node.Must(t, in, "nvidia-smi", "-L"))
			node.Must(t, in, "test", "-f", "/etc/cdi/nvidia.yaml")
		})
	}
}

func TestHooksDoNotFollowImageSymlinksIntoVolume(t *testing.T) {
	n := suite.Node(t)
	node.Must(t, node.Run, "sh", "-c", createOutsideDir)
	files := []registry.File{
		{Name: "etc/ld.so.cache", Link: "/volume/file"},
		{Name: "etc/ld.so.conf.d", Link: "/volume/dir"},
		{Name: "etc/cdi", Link: "/volume/new"},
	}
	runImage(t, n, "volume", files, func(pod *corev1.Pod) {
		node.Mount(pod, "/volume", hostPathVolume(outsideDir))
	})
	assert.Equal(t, unchangedListing, node.Must(t, node.Run, "sh", "-c", listOutsideDir))
}

// While the hooks run, the root directory of the container's init process is still the root directory of the host.
func TestHooksDoNotFollowSymlinksThroughProcfsToHost(t *testing.T) {
	n := suite.Node(t)
	node.Must(t, node.Run, "sh", "-c", createOutsideDir)
	const hostDir = "/proc/1/root" + outsideDir
	files := []registry.File{
		{Name: "etc/ld.so.cache", Link: hostDir + "/file"},
		{Name: "etc/ld.so.conf.d", Link: hostDir + "/dir"},
		{Name: "etc/cdi", Link: hostDir + "/dir"},
	}
	runImage(t, n, "procfs", files, func(*corev1.Pod) {})
	assert.Equal(t, unchangedListing, node.Must(t, node.Run, "sh", "-c", listOutsideDir))
}

// runImage pushes an image with the given files, and runs it in a privileged pod with one GPU.
func runImage(t *testing.T, n *node.Node, name string, files []registry.File, editPod func(*corev1.Pod)) node.Exec {
	t.Helper()
	layer, err := registry.NewLayer(ocispec.MediaTypeImageLayer, files...)
	require.NoError(t, err)
	require.NoError(t, n.PushImage(name, layer))

	pod := privilegedPod(name, node.Image(name), 1)
	pod.Spec.TerminationGracePeriodSeconds = new(int64(1))
	editPod(pod)
	return n.RunPod(t, pod).In["main"]
}

func TestPrestartHookDoesNotFollowSymlinksOutOfNestedImage(t *testing.T) {
	n := suite.Node(t)
	var docker fencetest.DockerPod
	docker.GPUs = 1
	runner := n.RunPod(t, docker.Pod(t, n, "nested-links")).In["runner"]
	// This call only waits for dockerd.
	fencetest.Docker(t, runner)
	node.Must(t, runner, "sh", "-c", createOutsideDir)

	for image, prefix := range linkPrefixes {
		steps := []string{"mkdir -p /tmp/$0/etc /tmp/$0/usr", "cd /tmp/$0", "tar -xf /nested.tar"}
		for path, target := range escapingLinks(prefix) {
			steps = append(steps, fmt.Sprintf("ln -s %s %s", target, path))
		}
		steps = append(steps, "tar -c . | docker import - $0")
		node.Must(t, runner, "sh", "-c", strings.Join(steps, " && "), image)

		nested := func(ctx context.Context, command ...string) (string, error) {
			// An image's own NVIDIA_VISIBLE_DEVICES comes earlier in the environment than the value that dockerd
			// adds for --gpus. The hook must ignore the earlier value.
			dockerRun := []string{
				"docker", "run", "--rm", "--network=none", "--env=NVIDIA_VISIBLE_DEVICES=elsewhere", "--gpus=all", image,
			}
			return runner(ctx, append(dockerRun, command...)...)
		}
		assert.Equal(t, fencetest.SMIListing(fencetest.Allocated(t, runner)[0].UUID), node.Must(t, nested, "nvidia-smi", "-L"))
		assert.Equal(t, unchangedListing, node.Must(t, runner, "sh", "-c", listOutsideDir))
	}
}
