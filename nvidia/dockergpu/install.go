package dockergpu

import (
	"fmt"
	"path"

	"github.com/gpuguard/gpuguard/nvidia/rootfs"
)

const (
	// dockerd supports --gpus if it finds either of these programs on its PATH. Since
	// version 29.2, it tries CDI first if it finds nvidia-cdi-hook, but it does not run that program.
	prestartHookName = "nvidia-container-runtime-hook"
	cdiHookName      = "nvidia-cdi-hook"

	// cdiSpecLink is the usual output path of "nvidia-ctk cdi generate". A spec that is
	// generated in the container therefore replaces gpuguard's spec and does not conflict with it.
	cdiSpecLink = "/etc/cdi/nvidia.yaml"
)

// toolkitDirs are the directories in which an image may have the programs of NVIDIA's container toolkit.
var toolkitDirs = []string{
	"/usr/bin", "/usr/sbin", "/usr/local/bin", "/usr/local/sbin", "/bin", "/sbin", "/usr/local/nvidia/toolkit",
}

// Install creates symlinks to gpuguard-hook and the CDI spec at the paths where dockerd
// looks for them. It does nothing if the image has NVIDIA's container toolkit. Symlinks,
// unlike mounts, can be replaced by a package manager that installs the toolkit later.
func Install(root rootfs.Root) error {
	if hasToolkit(root) {
		return nil
	}
	if err := createLinks(root); err != nil {
		return fmt.Errorf("add Docker's GPU support (to disable it, set the annotation gpuguard.io/nested: off): %w", err)
	}
	return nil
}

// createLinks skips symlinks that would be created on a volume. It links nvidia-cdi-hook,
// which makes dockerd prefer CDI, only if it has linked the CDI spec.
func createLinks(root rootfs.Root) error {
	if err := rootfs.IgnoreErrVolume(root.Symlink(HookPath, "/usr/bin/"+prestartHookName)); err != nil {
		return err
	}
	if root.Exists(cdiSpecLink) {
		return nil
	}
	if err := root.Symlink(SpecPath, cdiSpecLink); err != nil {
		return rootfs.IgnoreErrVolume(err)
	}
	return rootfs.IgnoreErrVolume(root.Symlink(HookPath, "/usr/bin/"+cdiHookName))
}

func hasToolkit(root rootfs.Root) bool {
	for _, dir := range toolkitDirs {
		for _, program := range []string{prestartHookName, cdiHookName, "nvidia-ctk"} {
			if root.Exists(path.Join(dir, program)) {
				return true
			}
		}
	}
	return false
}
