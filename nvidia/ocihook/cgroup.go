package ocihook

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/moby/sys/mountinfo"
	cdispecs "tags.cncf.io/container-device-interface/specs-go"

	"github.com/gpuguard/gpuguard/nvidia/cgroupbpf"
)

const (
	cgroupMountpoint = "/sys/fs/cgroup"

	// The controller fields of the lines in /proc/<pid>/cgroup that matter for devices.
	v1DevicesController = "devices"
	v2Controller        = ""
)

// allowDevices lets a nested container open the given devices, in addition to the devices
// that runc has allowed. This cannot bypass the fence, which is enforced on an ancestor cgroup.
func allowDevices(c container, nodes []*cdispecs.DeviceNode) error {
	dir, unified, err := findDeviceCgroup(c.pid)
	if err != nil {
		return err
	}
	if dir == "" {
		return nil
	}

	if unified {
		rules := slices.Concat(c.deviceRules, runcDefaultRules(), allowRules(nodes))
		return replacePrograms(dir, compile(rules))
	}
	for _, node := range nodes {
		rule := fmt.Appendf(nil, "c %d:%d rw", node.Major, node.Minor)
		if err := os.WriteFile(filepath.Join(dir, "devices.allow"), rule, 0); err != nil {
			return err
		}
	}
	return nil
}

// findDeviceCgroup returns the directory of the cgroup that controls a process's access to
// devices, and whether it is a cgroup v2 group. The directory is empty if neither cgroup v2
// nor the v1 devices controller is mounted.
func findDeviceCgroup(pid int) (dir string, unified bool, err error) {
	cgroupPaths, err := readCgroupPaths(pid)
	if err != nil {
		return "", false, err
	}
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(cgroupMountpoint))
	if err != nil {
		return "", false, err
	}

	// Search backwards, because a later mount on a path hides the earlier mounts.
	for _, mount := range slices.Backward(mounts) {
		isV2 := mount.FSType == "cgroup2" && mount.Mountpoint == cgroupMountpoint
		if !isV2 && !isV1DevicesMount(mount) {
			continue
		}
		cgroupPath := cgroupPaths[v1DevicesController]
		if isV2 {
			cgroupPath = cgroupPaths[v2Controller]
		}
		// In a container, the mount shows only the part of the hierarchy below mount.Root.
		relativePath, err := filepath.Rel(mount.Root, cgroupPath)
		if err != nil || !filepath.IsLocal(relativePath) {
			return "", false, fmt.Errorf("cgroup %q is outside the mount at %s", cgroupPath, mount.Mountpoint)
		}
		return filepath.Join(mount.Mountpoint, relativePath), isV2, nil
	}
	return "", false, nil
}

func isV1DevicesMount(mount *mountinfo.Info) bool {
	return mount.FSType == "cgroup" && slices.Contains(strings.Split(mount.VFSOptions, ","), v1DevicesController)
}

// readCgroupPaths returns the cgroup paths of a process by controller. Each line of
// /proc/<pid>/cgroup has the form "<hierarchy ID>:<controllers>:<path>".
func readCgroupPaths(pid int) (map[string]string, error) {
	data, err := os.ReadFile(fmt.Sprintf("/proc/%d/cgroup", pid))
	if err != nil {
		return nil, err
	}
	paths := map[string]string{}
	for line := range strings.Lines(string(data)) {
		fields := strings.SplitN(strings.TrimSuffix(line, "\n"), ":", 3)
		if len(fields) == 3 {
			paths[fields[1]] = fields[2]
		}
	}
	return paths, nil
}

// replacePrograms replaces all BPF device programs of a cgroup with a new program. Attaching
// one more program would not be enough, because any attached program can deny access. The old
// programs cannot be extended either, because a hardened kernel does not reveal their instructions.
func replacePrograms(dir string, instructions asm.Instructions) error {
	group, err := cgroupbpf.Open(dir)
	if err != nil {
		return err
	}
	defer group.Close()
	attached, err := group.Programs()
	if err != nil {
		return err
	}
	// A cgroup with no program already allows every device.
	if len(attached) == 0 {
		return nil
	}
	everyProgram := func(ebpf.ProgramID) (bool, error) { return true, nil }
	return group.Replace(attached, cgroupbpf.Program{Instructions: instructions, Replaces: everyProgram})
}
