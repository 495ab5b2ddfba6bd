package node

import (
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

// libraryPath matches the path of a library in the output of ldd.
var libraryPath = regexp.MustCompile(`(/\S+) \(0x`)

// ProgramFiles returns the files that put the programs in an image's /bin, with the libraries that they load.
func ProgramFiles(programs ...string) (files []registry.File, err error) {
	// sources maps a path in the image to the path on the node.
	sources := map[string]string{}
	for _, path := range programs {
		sources["bin/"+filepath.Base(path)] = path
		ldd := exec.Command("ldd", path)
		ldd.Env = debianEnvironment()
		// ldd fails for a static program, which needs no libraries.
		listing, _ := ldd.Output()
		for _, match := range libraryPath.FindAllStringSubmatch(string(listing), -1) {
			library := match[1]
			name := strings.TrimPrefix(strings.TrimPrefix(library, debianDir()), "/")
			sources[name] = library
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

// GlibcFiles returns the host's C library, which the driver's programs and libraries need.
func GlibcFiles() ([]registry.File, error) { return ProgramFiles("/usr/bin/true") }

// nestedRoot returns the file /nested.tar, for "docker import".
// It is a root filesystem with glibc, busybox and the workload program.
func nestedRoot() (registry.File, error) {
	busybox, err := debianProgram("busybox")
	if err != nil {
		return registry.File{}, err
	}
	files, err := ProgramFiles("/usr/bin/true", busybox, filepath.Join(buildDir(), "workload"))
	if err != nil {
		return registry.File{}, err
	}
	files = append(files,
		registry.File{Name: "workload", Link: "bin/workload"},
		registry.File{Name: "bin/sh", Link: "busybox"},
	)
	archive, err := registry.Tar(files...)
	return registry.File{Name: "nested.tar", Data: archive}, err
}

// pushOnce pushes an image of the base layer and the programs, and returns its full name. If withNestedRoot is set,
// the image also has /nested.tar. Later calls with the same name push nothing.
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

// CurrentDockerImages returns an image with the current release of dockerd, and an image with its client.
// Like an image that is based on musl, the daemon's image has no glibc.
func (n *Node) CurrentDockerImages(t *testing.T) (daemon, client string) {
	t.Helper()
	daemon, err := n.pushOnce("current-dockerd", false,
		requireTool(t, "docker", "dockerd"),
		requireTool(t, "docker", "runc"),
		requireTool(t, "bin", "containerd"),
		requireTool(t, "bin", "containerd-shim-runc-v2"),
	)
	require.NoError(t, err)
	client, err = n.pushOnce("current-docker", true, requireTool(t, "docker", "docker"))
	require.NoError(t, err)
	return daemon, client
}

// ContainerdImage returns an image with containerd and ctr.
func (n *Node) ContainerdImage(t *testing.T) string {
	t.Helper()
	image, err := n.pushOnce("containerd", true,
		requireTool(t, "bin", "containerd"),
		requireTool(t, "bin", "ctr"),
		requireTool(t, "bin", "containerd-shim-runc-v2"),
		requireTool(t, "docker", "runc"),
	)
	require.NoError(t, err)
	return image
}

// ToolkitImage returns an image with the NVIDIA Container Toolkit.
func (n *Node) ToolkitImage(t *testing.T) string {
	t.Helper()
	image, err := n.pushOnce("toolkit", false, Toolkit(t, "nvidia-ctk"), Toolkit(t, "nvidia-cdi-hook"))
	require.NoError(t, err)
	return image
}

// GlibcImage returns an image with glibc, in which the driver's programs can run.
func (n *Node) GlibcImage(t *testing.T) string {
	t.Helper()
	image, err := n.pushOnce("glibc", false, "/usr/bin/true")
	require.NoError(t, err)
	return image
}

// InitImage returns an image with tini and dumb-init.
func (n *Node) InitImage(t *testing.T) string {
	t.Helper()
	image, err := n.pushOnce("inits", false,
		requireTool(t, "debian", "usr/bin/tini"),
		requireTool(t, "debian", "usr/bin/dumb-init"),
	)
	require.NoError(t, err)
	return image
}

// BashImage returns an image with the host's bash.
func (n *Node) BashImage(t *testing.T) string {
	t.Helper()
	image, err := n.pushOnce("bash", false, "/bin/bash")
	require.NoError(t, err)
	return image
}

// PythonBaseImage returns an image with the glibc libraries that a conda environment needs.
func (n *Node) PythonBaseImage(t *testing.T) string {
	t.Helper()
	files, err := GlibcFiles()
	require.NoError(t, err)
	libcIndex := slices.IndexFunc(files, func(f registry.File) bool { return filepath.Base(f.Name) == "libc.so.6" })
	libraryDir := filepath.Dir(files[libcIndex].Name)

	libraries := []string{"libm.so.6", "libdl.so.2", "librt.so.1", "libpthread.so.0", "libutil.so.1", "libresolv.so.2"}
	for _, name := range libraries {
		path := filepath.Join(libraryDir, name)
		data, err := os.ReadFile("/" + path)
		require.NoError(t, err)
		files = append(files, registry.File{Name: path, Data: data})
	}

	layer, err := registry.NewLayer(ocispec.MediaTypeImageLayer, files...)
	require.NoError(t, err)
	require.NoError(t, n.PushImage("python-base", layer))
	return Image("python-base")
}
