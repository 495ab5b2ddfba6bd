// Package ocihook holds the OCI hooks that gpuguard-hook runs. A hook runs as root
// beside an untrusted image, so it takes no path, variable or program from it.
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

// Run runs the hook that the arguments name.
func Run(args []string) error {
	hooks := map[string]func(container, []string) error{
		dockergpu.LinkDriverCommand: func(c container, args []string) error { return linkDriver(c.root, args) },
		dockergpu.InstallCommand:    func(c container, _ []string) error { return dockergpu.Install(c.root) },
		"prestart":                  func(c container, _ []string) error { return prestart(c) },
	}
	if len(args) == 0 || hooks[args[0]] == nil {
		return errors.New("version " + version.Version + ", run by runc as: gpuguard-hook link-driver|offer-docker|prestart")
	}
	c, err := readContainer(os.Stdin)
	if err != nil {
		return fmt.Errorf("read the container's state: %w", err)
	}
	// What the hooks make is for the container's user to read.
	unix.Umask(0)
	return hooks[args[0]](c, args[1:])
}

// container is one whose mounts are made and whose root is not yet changed.
type container struct {
	pid         int
	root        rootfs.Root
	env         []string
	deviceRules []specs.LinuxDeviceCgroup
}

func readContainer(stdin io.Reader) (container, error) {
	var state specs.State
	if err := json.NewDecoder(stdin).Decode(&state); err != nil {
		return container{}, err
	}
	data, err := os.ReadFile(filepath.Join(state.Bundle, "config.json"))
	if err != nil {
		return container{}, err
	}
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
	if spec.Root.Path == "" {
		return container{}, errors.New("its spec names no root")
	}
	if !filepath.IsAbs(spec.Root.Path) {
		spec.Root.Path = filepath.Join(state.Bundle, spec.Root.Path)
	}
	return container{state.Pid, rootfs.Root{Path: spec.Root.Path, Descriptors: rootfs.OwnDescriptors}, spec.Process.Env, spec.Linux.Resources.Devices}, nil
}
