// Package ocihook implements the OCI hooks of gpuguard-hook. A hook runs as root on the
// root filesystem of an untrusted image. It therefore runs no program from the image, and
// does not let the image choose its environment or the host paths that it uses.
package ocihook

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/gpuguard/gpuguard/internal/version"
	"github.com/gpuguard/gpuguard/nvidia/dockergpu"
	"github.com/gpuguard/gpuguard/nvidia/rootfs"
)

// prestartCommand is the argument that dockerd passes to nvidia-container-runtime-hook.
const prestartCommand = "prestart"

// hookFunc runs a hook. It receives the arguments that follow the name of the hook.
type hookFunc func(c container, args []string) error

// Run runs the hook that args[0] names, for the container whose OCI state is on stdin.
func Run(args []string) error {
	hooks := map[string]hookFunc{
		dockergpu.LinkDriverCommand: func(c container, args []string) error { return linkDriver(c.root, args) },
		dockergpu.InstallCommand:    func(c container, _ []string) error { return dockergpu.Install(c.root) },
		prestartCommand:             func(c container, _ []string) error { return prestart(c) },
	}
	if len(args) == 0 || hooks[args[0]] == nil {
		return fmt.Errorf("version %s, run by runc as: gpuguard-hook link-driver|offer-docker|prestart", version.Version)
	}
	hook := hooks[args[0]]

	c, err := readContainer(os.Stdin)
	if err != nil {
		return fmt.Errorf("read the container's state: %w", err)
	}
	// Clear the umask, so that the container's user can read the files that the hook creates.
	unix.Umask(0)
	return hook(c, args[1:])
}

// container is the container that a hook runs for. The runtime has set up its mounts,
// but has not yet called pivot_root.
type container struct {
	pid         int
	root        rootfs.Root
	env         []string
	deviceRules []specs.LinuxDeviceCgroup
}

// readContainer reads the container's OCI state from stdin, and its spec from the bundle.
func readContainer(stdin io.Reader) (container, error) {
	var state specs.State
	if err := json.NewDecoder(stdin).Decode(&state); err != nil {
		return container{}, err
	}
	data, err := os.ReadFile(filepath.Join(state.Bundle, "config.json"))
	if err != nil {
		return container{}, err
	}

	// Decode only the parts of the spec that the hooks need.
	var spec struct {
		Root    struct{ Path string }
		Process struct{ Env []string }
		Linux   struct {
			Resources struct{ Devices []specs.LinuxDeviceCgroup }
		}
	}
	if err := json.Unmarshal(data, &spec); err != nil {
		return container{}, err
	}

	rootPath := spec.Root.Path
	if rootPath == "" {
		return container{}, errors.New("the spec has no root path")
	}
	if !filepath.IsAbs(rootPath) {
		rootPath = filepath.Join(state.Bundle, rootPath)
	}
	return container{
		pid:         state.Pid,
		root:        rootfs.Root{Path: rootPath, Descriptors: rootfs.OwnDescriptors},
		env:         spec.Process.Env,
		deviceRules: spec.Linux.Resources.Devices,
	}, nil
}
