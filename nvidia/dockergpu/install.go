package dockergpu

import (
	"errors"
	"fmt"
	"path"

	"github.com/gpuguard/gpuguard/nvidia/rootfs"
)

const (
	// dockerd offers --gpus if it finds either on its PATH. From 29.2 it tries CDI
	// first where it finds the second, which it does not run.
	prestartHookName = "nvidia-container-runtime-hook"
	cdiHookName      = "nvidia-cdi-hook"

	// cdiSpecLink has the name that "nvidia-ctk cdi generate" is commonly given,
	// so that such a spec replaces the kit's and does not conflict with it.
	cdiSpecLink = "/etc/cdi/nvidia.yaml"
)

// Install puts the kit where dockerd looks, unless the image has NVIDIA's
// toolkit. Links, unlike mounts, let a package manager install that later.
func Install(root rootfs.Root) error {
	if hasToolkit(root) {
		return nil
	}
	err := rootfs.IgnoreErrVolume(root.Symlink(HookPath, "/usr/bin/"+prestartHookName))
	if err == nil && !root.Exists(cdiSpecLink) {
		if err = root.Symlink(SpecPath, cdiSpecLink); err == nil {
			err = root.Symlink(HookPath, "/usr/bin/"+cdiHookName)
		}
	}
	if err != nil && !errors.Is(err, rootfs.ErrVolume) {
		return fmt.Errorf("add Docker's GPU support, which the annotation gpuguard.io/nested: off leaves out: %w", err)
	}
	return nil
}

func hasToolkit(root rootfs.Root) bool {
	for _, dir := range []string{"/usr/bin", "/usr/sbin", "/usr/local/bin", "/usr/local/sbin", "/bin", "/sbin", "/usr/local/nvidia/toolkit"} {
		for _, program := range []string{prestartHookName, cdiHookName, "nvidia-ctk"} {
			if root.Exists(path.Join(dir, program)) {
				return true
			}
		}
	}
	return false
}
