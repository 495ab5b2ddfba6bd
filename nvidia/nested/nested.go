// Package nested supports containers that are started from inside a privileged container.
// It keeps them in the privileged container's cgroup, and therefore inside the fence,
// and it lets the privileged container give its GPUs to them.
package nested

import (
	"fmt"
	"path"
	"slices"
	"strings"

	specs "github.com/opencontainers/runtime-spec/specs-go"

	"github.com/gpuguard/gpuguard/internal/cgroup"
)

// Privileged reports whether the spec belongs to a privileged container. Such a spec
// normally allows all devices. With containerd's privileged_without_host_devices it does
// not, and only the writable sysfs distinguishes it from a spec that just adds CAP_SYS_ADMIN.
func Privileged(spec *specs.Spec) bool {
	resources := spec.Linux.Resources
	if resources != nil && slices.ContainsFunc(resources.Devices, allowsAllDevices) {
		return true
	}
	capabilities := spec.Process.Capabilities
	hasSysAdmin := capabilities != nil && slices.Contains(capabilities.Bounding, "CAP_SYS_ADMIN")
	return hasSysAdmin && slices.ContainsFunc(spec.Mounts, isWritableSysfs)
}

func allowsAllDevices(rule specs.LinuxDeviceCgroup) bool {
	matchesAllTypes := rule.Type == "" || rule.Type == "a"
	return rule.Allow && matchesAllTypes
}

func isWritableSysfs(mount specs.Mount) bool {
	return mount.Type == "sysfs" && !slices.Contains(mount.Options, "ro")
}

// ConfineCgroups makes a privileged container see its own cgroup as the root cgroup.
// Otherwise dockerd would create /docker in the host's root cgroup, outside the pod.
func ConfineCgroups(spec *specs.Spec, unified bool) error {
	// Cgroup v1 needs no namespace, because runc bind-mounts only the container's own cgroup directories.
	if unified {
		spec.Linux.Namespaces = slices.DeleteFunc(spec.Linux.Namespaces, func(ns specs.LinuxNamespace) bool {
			return ns.Type == specs.CgroupNamespace
		})
		spec.Linux.Namespaces = append(spec.Linux.Namespaces, specs.LinuxNamespace{Type: specs.CgroupNamespace})
	}
	return replaceHostCgroups(spec)
}

// replaceHostCgroups mounts the container's own cgroups at /sys/fs/cgroup if a volume would
// expose the host's cgroups there. Many Docker-in-Docker manifests have a hostPath volume
// on /sys/fs/cgroup or /sys.
func replaceHostCgroups(spec *specs.Spec) error {
	exposesHostCgroups := false
	for _, mount := range spec.Mounts {
		if !isBindMount(mount) {
			continue
		}
		switch {
		case isWithin(mount.Destination, cgroup.Mountpoint):
			exposesHostCgroups = true
		case isWithin(cgroup.Mountpoint, mount.Destination):
			// The volume is on a parent directory, so it stays. If it is shared, the new
			// cgroup mount below it would propagate to the host.
			if slices.Contains(mount.Options, "rshared") {
				return fmt.Errorf("the Bidirectional volume on %s would let nested containers out of the fence; "+
					"use HostToContainer, or add the namespace to fence.exempt_namespaces", mount.Destination)
			}
			exposesHostCgroups = true
		}
	}
	if !exposesHostCgroups {
		return nil
	}

	spec.Mounts = slices.DeleteFunc(spec.Mounts, func(mount specs.Mount) bool {
		return isWithin(mount.Destination, cgroup.Mountpoint)
	})
	spec.Mounts = append(spec.Mounts, specs.Mount{
		Destination: cgroup.Mountpoint,
		Type:        "cgroup",
		Source:      "cgroup",
		Options:     []string{"nosuid", "noexec", "nodev", "relatime", "rw"},
	})
	return nil
}

func isBindMount(mount specs.Mount) bool {
	return mount.Type == "bind" || slices.Contains(mount.Options, "bind") || slices.Contains(mount.Options, "rbind")
}

// isWithin reports whether name is dir or a path below dir.
func isWithin(name, dir string) bool {
	return strings.HasPrefix(path.Join("/", name)+"/", path.Join("/", dir)+"/")
}
