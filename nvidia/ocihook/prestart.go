package ocihook

import (
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/moby/sys/userns"
	cdispecs "tags.cncf.io/container-device-interface/specs-go"

	"github.com/gpuguard/gpuguard/nvidia/dockergpu"
	"github.com/gpuguard/gpuguard/nvidia/rootfs"
)

// prestart stands in for NVIDIA's hook under a nested dockerd. runc has read
// the spec by now, so it carries out the kit's edits itself.
func prestart(c container) error {
	data, err := os.ReadFile(dockergpu.SpecPath)
	if err != nil {
		return err
	}
	var spec cdispecs.Spec
	if err := json.Unmarshal(data, &spec); err != nil {
		return fmt.Errorf("read %s: %w", dockergpu.SpecPath, err)
	}
	edits, err := dockergpu.Select(&spec, requestIn(c.env))
	if err != nil {
		return err
	}
	// Under a rootless dockerd runc sets no device rules, and no node can be made.
	if userns.RunningInUserNS() {
		for _, node := range edits.DeviceNodes {
			edits.Mounts = append(edits.Mounts, &cdispecs.Mount{HostPath: node.Path, ContainerPath: node.Path})
		}
		edits.DeviceNodes = nil
	} else if err := admit(c, edits.DeviceNodes); err != nil {
		return fmt.Errorf("let the container's cgroup open its GPUs: %w", err)
	}
	return rootfs.InMountNamespace(c.pid, func(descriptors rootfs.Descriptors) error {
		return furnish(rootfs.Root{Path: c.root.Path, Descriptors: descriptors}, edits)
	})
}

// requestIn returns the value of --gpus, which dockerd puts after the image's variables.
func requestIn(env []string) (list string) {
	for _, entry := range env {
		if value, found := strings.CutPrefix(entry, "NVIDIA_VISIBLE_DEVICES="); found {
			list = value
		}
	}
	return list
}

func furnish(root rootfs.Root, edits cdispecs.ContainerEdits) error {
	for _, node := range edits.DeviceNodes {
		if err := rootfs.IgnoreErrVolume(root.Mknod(node.Path, uint32(node.Major), uint32(node.Minor))); err != nil {
			return err
		}
	}
	for _, mount := range edits.Mounts {
		if err := root.Bind(mount.HostPath, mount.ContainerPath, slices.Contains(mount.Options, "ro")); err != nil {
			return err
		}
	}
	// The kit names no other hook than link-driver.
	for _, hook := range edits.Hooks {
		if err := linkDriver(root, hook.Args[min(2, len(hook.Args)):]); err != nil {
			return err
		}
	}
	return nil
}
