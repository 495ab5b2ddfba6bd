package inject

import (
	"path"
	"slices"
	"strings"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"tags.cncf.io/container-device-interface/pkg/cdi"
	cdispecs "tags.cncf.io/container-device-interface/specs-go"

	"github.com/gpuguard/gpuguard/nvidia/dockergpu"
)

// hookEnv returns the environment for gpuguard-hook. It must not be empty, because
// a hook with no environment inherits the environment variables of the image.
func hookEnv() []string { return []string{"LANG=C"} }

// AddHook adds gpuguard-hook to the spec as a createContainer hook, which runs
// after the container's mounts have been set up.
func AddHook(spec *specs.Spec, hookPath string, args ...string) {
	if spec.Hooks == nil {
		spec.Hooks = &specs.Hooks{}
	}
	hook := specs.Hook{Path: hookPath, Args: append([]string{hookPath}, args...), Env: hookEnv()}
	spec.Hooks.CreateContainer = append(spec.Hooks.CreateContainer, hook)
}

// ReplaceHooks returns a copy of the edits in which a single run of gpuguard-hook
// replaces all hooks. It creates the same symlinks as the original hooks, and updates
// ld.so.cache. The other hooks of NVIDIA's toolkit, for CUDA forward compatibility
// and the EGL application profile, are dropped.
func ReplaceHooks(edits cdispecs.ContainerEdits, hookPath string) cdispecs.ContainerEdits {
	flags := slices.Concat(libraryFlags(edits.Mounts), linkFlags(edits.Hooks))
	edits.Hooks = nil
	if len(flags) > 0 {
		edits.Hooks = []*cdispecs.Hook{{
			HookName: cdi.CreateContainerHook,
			Path:     hookPath,
			Args:     append([]string{hookPath, dockergpu.LinkDriverCommand}, flags...),
			Env:      hookEnv(),
		}}
	}
	return edits
}

// libraryFlags returns a --library flag for each mounted shared library.
func libraryFlags(mounts []*cdispecs.Mount) []string {
	var flags []string
	for _, mount := range mounts {
		if isLibrary, _ := path.Match("lib*.so*", path.Base(mount.ContainerPath)); isLibrary {
			flags = append(flags, "--library="+mount.ContainerPath)
		}
	}
	return flags
}

// linkFlags returns a --link flag for each symlink that the hooks create. It understands
// both the toolkit's create-symlinks hook and gpuguard's link-driver hook.
func linkFlags(hooks []*cdispecs.Hook) []string {
	var flags []string
	for _, hook := range hooks {
		if !slices.Contains(hook.Args, "create-symlinks") && !slices.Contains(hook.Args, dockergpu.LinkDriverCommand) {
			continue
		}
		for _, arg := range hook.Args {
			if strings.Contains(arg, "::") {
				flags = append(flags, "--link="+strings.TrimPrefix(arg, "--link="))
			}
		}
	}
	return flags
}
