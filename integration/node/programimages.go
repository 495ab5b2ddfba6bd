package node

import (
	"errors"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/integration/registry"
)

var libraryPath = regexp.MustCompile(`(/\S+) \(0x`)

// ProgramFiles returns programs for an image's /bin, with the libraries that they load.
func ProgramFiles(programs ...string) (files []registry.File, err error) {
	sources := map[string]string{}
	for _, path := range programs {
		sources["bin/"+filepath.Base(path)] = path
		ldd := exec.Command("ldd", path)
		ldd.Env = debianEnvironment()
		// It fails on a static program, which needs nothing.
		listing, _ := ldd.Output()
		for _, match := range libraryPath.FindAllStringSubmatch(string(listing), -1) {
			sources[strings.TrimPrefix(strings.TrimPrefix(match[1], debianDir()), "/")] = match[1]
		}
	}
	for _, name := range slices.Sorted(maps.Keys(sources)) {
		data, err := os.ReadFile(sources[name])
		if err != nil {
			return nil, err
		}
		files = append(files, registry.File{Name: name, Data: data})
	}
	return files, nil
}

// GlibcFiles returns the machine's C library, which the driver's files need.
func GlibcFiles() ([]registry.File, error) { return ProgramFiles("/usr/bin/true") }

// nestedRoot is /nested.tar: a root filesystem with glibc, for "docker import".
func nestedRoot() (registry.File, error) {
	busybox, err := debianProgram("busybox")
	if err != nil {
		return registry.File{}, err
	}
	files, err := ProgramFiles("/usr/bin/true", busybox, filepath.Join(buildDir(), "workload"))
	if err != nil {
		return registry.File{}, err
	}
	archive, err := registry.Tar(append(files, registry.File{Name: "workload", Link: "bin/workload"}, registry.File{Name: "bin/sh", Link: "busybox"})...)
	return registry.File{Name: "nested.tar", Data: archive}, err
}

// pushOnce pushes the base image with programs on top, and /nested.tar if asked.
func (n *Node) pushOnce(name string, withNestedRoot bool, programs ...string) (string, error) {
	if n.pushed[name] {
		return Image(name), nil
	}
	files, err := ProgramFiles(programs...)
	if err != nil {
		return "", err
	}
	if withNestedRoot {
		nested, err := nestedRoot()
		if err != nil {
			return "", err
		}
		files = append(files, nested)
	}
	layer, err := registry.NewLayer(ocispec.MediaTypeImageLayer, files...)
	if err != nil {
		return "", err
	}
	n.pushed[name] = true
	return Image(name), n.PushImage(name, layer)
}

// DockerImage returns an image with Debian's dockerd and client, and nothing from NVIDIA.
func (n *Node) DockerImage() (string, error) {
	var programs []string
	for _, name := range []string{"dockerd", "docker", "containerd", "containerd-shim-runc-v2", "runc"} {
		path, err := debianProgram(name)
		if err != nil {
			return "", err
		}
		programs = append(programs, path)
	}
	return n.pushOnce("docker", true, programs...)
}

// CurrentDockerImages returns an image of the current dockerd that, like a musl
// one, has no glibc, and an image of its client.
func (n *Node) CurrentDockerImages(t *testing.T) (daemon, client string) {
	t.Helper()
	daemon, err := n.pushOnce("current-dockerd", false,
		requireTool(t, "docker", "dockerd"), requireTool(t, "docker", "runc"), requireTool(t, "bin", "containerd"), requireTool(t, "bin", "containerd-shim-runc-v2"))
	require.NoError(t, err)
	client, err = n.pushOnce("current-docker", true, requireTool(t, "docker", "docker"))
	require.NoError(t, err)
	return daemon, client
}

// ContainerdImage returns an image with containerd and ctr.
func (n *Node) ContainerdImage(t *testing.T) string {
	t.Helper()
	image, err := n.pushOnce("containerd", true, requireTool(t, "bin", "containerd"), requireTool(t, "bin", "ctr"), requireTool(t, "bin", "containerd-shim-runc-v2"), requireTool(t, "docker", "runc"))
	require.NoError(t, err)
	return image
}

// ToolkitImage returns an image with NVIDIA's toolkit.
func (n *Node) ToolkitImage(t *testing.T) string {
	t.Helper()
	image, err := n.pushOnce("toolkit", false, Toolkit(t, "nvidia-ctk"), Toolkit(t, "nvidia-cdi-hook"))
	require.NoError(t, err)
	return image
}

// GlibcImage returns an image in which the driver's programs run.
func (n *Node) GlibcImage(t *testing.T) string {
	t.Helper()
	image, err := n.pushOnce("glibc", false, "/usr/bin/true")
	require.NoError(t, err)
	return image
}

// InitImage returns an image with tini and dumb-init.
func (n *Node) InitImage(t *testing.T) string {
	t.Helper()
	image, err := n.pushOnce("inits", false, requireTool(t, "debian", "usr/bin/tini"), requireTool(t, "debian", "usr/bin/dumb-init"))
	require.NoError(t, err)
	return image
}

// BashImage returns an image with the machine's bash.
func (n *Node) BashImage(t *testing.T) string {
	t.Helper()
	image, err := n.pushOnce("bash", false, "/bin/bash")
	require.NoError(t, err)
	return image
}

// PythonBaseImage returns an image with all of glibc's libraries, which is what a conda environment needs.
func (n *Node) PythonBaseImage(t *testing.T) string {
	t.Helper()
	files, err := GlibcFiles()
	require.NoError(t, err)
	libc := files[slices.IndexFunc(files, func(f registry.File) bool { return filepath.Base(f.Name) == "libc.so.6" })]
	for _, name := range []string{"libm.so.6", "libdl.so.2", "librt.so.1", "libpthread.so.0", "libutil.so.1", "libresolv.so.2"} {
		path := filepath.Join(filepath.Dir(libc.Name), name)
		data, err := os.ReadFile("/" + path)
		require.NoError(t, err)
		files = append(files, registry.File{Name: path, Data: data})
	}
	layer, err := registry.NewLayer(ocispec.MediaTypeImageLayer, files...)
	require.NoError(t, errors.Join(err, n.PushImage("python-base", layer)))
	return Image("python-base")
}
