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

// prestart replaces NVIDIA's prestart hook for a container that a nested dockerd starts with
// --gpus. runc has already read the OCI spec, so the hook must apply the CDI edits itself.
func prestart(c container) error {
	data, err := os.ReadFile(dockergpu.SpecPath)
	if err != nil {
		return err
	}
	var spec cdispecs.Spec
	if err := json.Unmarshal(data, &spec); err != nil {
		return fmt.Errorf("read %s: %w", dockergpu.SpecPath, err)
	}
	edits, err := dockergpu.Select(&spec, requestedGPUs(c.env))
	if err != nil {
		return err
	}

	if userns.RunningInUserNS() {
		// With rootless Docker, runc sets no device rules and mknod is not permitted.
		// Bind-mount the device nodes instead.
		for _, node := range edits.DeviceNodes {
			edits.Mounts = append(edits.Mounts, &cdispecs.Mount{HostPath: node.Path, ContainerPath: node.Path})
		}
		edits.DeviceNodes = nil
	} else if err := allowDevices(c, edits.DeviceNodes); err != nil {
		return fmt.Errorf("allow the GPUs in the container's cgroup: %w", err)
	}

	return rootfs.InMountNamespace(c.pid, func(descriptors rootfs.Descriptors) error {
		return applyEdits(rootfs.Root{Path: c.root.Path, Descriptors: descriptors}, edits)
	})
}

// requestedGPUs returns the GPU list from --gpus. dockerd passes it in NVIDIA_VISIBLE_DEVICES
// after the variables of the image, so the last value is used.
func requestedGPUs(env []string) string {
	var list string
	for _, entry := range env {
		if value, ok := strings.CutPrefix(entry, "NVIDIA_VISIBLE_DEVICES="); ok {
			list = value
		}
	}
	return list
}

// applyEdits creates the device nodes, mounts and driver symlinks of the edits. The calling
// thread must be in the container's mount namespace.
func applyEdits(root rootfs.Root, edits cdispecs.ContainerEdits) error {
	for _, node := range edits.DeviceNodes {
		if err := rootfs.IgnoreErrVolume(root.Mknod(node.Path, uint32(node.Major), uint32(node.Minor))); err != nil {
			return err
		}
	}
	for _, mount := range edits.Mounts {
		readOnly := slices.Contains(mount.Options, "ro")
		if err := root.Bind(mount.HostPath, mount.ContainerPath, readOnly); err != nil {
			return err
		}
	}
	// link-driver is the only hook in the CDI spec that the shim writes.
	for _, hook := range edits.Hooks {
		// Skip the program name and the subcommand.
		flags := hook.Args[min(2, len(hook.Args)):]
		if err := linkDriver(root, flags); err != nil {
			return err
		}
	}
	return nil
}
