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

// hookEnv is never empty: a hook with no environment would inherit the image's.
func hookEnv() []string { return []string{"LANG=C"} }

// AddHook has gpuguard-hook run once the container's mounts are made.
func AddHook(spec *specs.Spec, hookPath string, args ...string) {
	if spec.Hooks == nil {
		spec.Hooks = &specs.Hooks{}
	}
	hook := specs.Hook{Path: hookPath, Args: append([]string{hookPath}, args...), Env: hookEnv()}
	spec.Hooks.CreateContainer = append(spec.Hooks.CreateContainer, hook)
}

// WithOwnHook returns the edits with one run of gpuguard-hook in place of their
// hooks. It makes the same links and updates the loader's cache. The toolkit's
// other hooks, for forward compatibility and EGL's profile, are left out.
func WithOwnHook(edits cdispecs.ContainerEdits, hookPath string) cdispecs.ContainerEdits {
	var args []string
	for _, mount := range edits.Mounts {
		if isLibrary, _ := path.Match("lib*.so*", path.Base(mount.ContainerPath)); isLibrary {
			args = append(args, "--library="+mount.ContainerPath)
		}
	}
	for _, hook := range edits.Hooks {
		if !slices.Contains(hook.Args, "create-symlinks") && !slices.Contains(hook.Args, dockergpu.LinkDriverCommand) {
			continue
		}
		for _, arg := range hook.Args {
			if strings.Contains(arg, "::") {
				args = append(args, "--link="+strings.TrimPrefix(arg, "--link="))
			}
		}
	}
	edits.Hooks = nil
	if len(args) > 0 {
		args = append([]string{hookPath, dockergpu.LinkDriverCommand}, args...)
		edits.Hooks = []*cdispecs.Hook{{HookName: cdi.CreateContainerHook, Path: hookPath, Args: args, Env: hookEnv()}}
	}
	return edits
}
