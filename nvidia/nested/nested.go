// Package nested keeps the containers that a privileged container starts
// inside its cgroup, and so inside the fence, and lets it give them its GPUs.
package nested

import (
	"fmt"
	"path"
	"slices"
	"strings"

	specs "github.com/opencontainers/runtime-spec/specs-go"

	"github.com/gpuguard/gpuguard/internal/cgroup"
)

// Privileged reports whether a spec is that of a privileged container. Under
// privileged_without_host_devices only its writable sysfs shows it.
func Privileged(spec *specs.Spec) bool {
	if resources := spec.Linux.Resources; resources != nil && slices.ContainsFunc(resources.Devices, allowsEverything) {
		return true
	}
	capabilities := spec.Process.Capabilities
	return capabilities != nil && slices.Contains(capabilities.Bounding, "CAP_SYS_ADMIN") &&
		slices.ContainsFunc(spec.Mounts, func(m specs.Mount) bool { return m.Type == "sysfs" && !slices.Contains(m.Options, "ro") })
}

func allowsEverything(rule specs.LinuxDeviceCgroup) bool {
	return rule.Allow && (rule.Type == "" || rule.Type == "a")
}

// ConfineCgroups shows a privileged container its own cgroup as the root. Otherwise
// dockerd makes /docker at the host's root, outside the pod.
func ConfineCgroups(spec *specs.Spec, unified bool) error {
	// On v1 runc gets the same effect by binding the container's own directories.
	if unified {
		spec.Linux.Namespaces = slices.DeleteFunc(spec.Linux.Namespaces, func(ns specs.LinuxNamespace) bool {
			return ns.Type == specs.CgroupNamespace
		})
		spec.Linux.Namespaces = append(spec.Linux.Namespaces, specs.LinuxNamespace{Type: specs.CgroupNamespace})
	}
	return replaceHostCgroups(spec)
}

// replaceHostCgroups undoes a hostPath volume on /sys/fs/cgroup or /sys, which
// many Docker-in-Docker manifests have.
func replaceHostCgroups(spec *specs.Spec) error {
	exposed := false
	for _, m := range spec.Mounts {
		if !isBind(m) || !within(m.Destination, cgroup.Mountpoint) && !within(cgroup.Mountpoint, m.Destination) {
			continue
		}
		// A mount made below this one would appear on the host too.
		if !within(m.Destination, cgroup.Mountpoint) && slices.Contains(m.Options, "rshared") {
			return fmt.Errorf("the Bidirectional volume on %s would let nested containers out of the fence; "+
				"use HostToContainer, or add the namespace to fence.exempt_namespaces", m.Destination)
		}
		exposed = true
	}
	if !exposed {
		return nil
	}
	spec.Mounts = slices.DeleteFunc(spec.Mounts, func(m specs.Mount) bool { return within(m.Destination, cgroup.Mountpoint) })
	spec.Mounts = append(spec.Mounts, specs.Mount{
		Destination: cgroup.Mountpoint,
		Type:        "cgroup",
		Source:      "cgroup",
		Options:     []string{"nosuid", "noexec", "nodev", "relatime", "rw"},
	})
	return nil
}

func isBind(m specs.Mount) bool {
	return m.Type == "bind" || slices.Contains(m.Options, "bind") || slices.Contains(m.Options, "rbind")
}

func within(name, dir string) bool {
	return strings.HasPrefix(path.Join("/", name)+"/", path.Join("/", dir)+"/")
}
