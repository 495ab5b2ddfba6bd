package ocihook

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cilium/ebpf/asm"
	"github.com/moby/sys/mountinfo"
	cdispecs "tags.cncf.io/container-device-interface/specs-go"

	"github.com/gpuguard/gpuguard/nvidia/cgroupbpf"
)

// admit adds devices to those that runc has let a nested container open. It
// cannot open the fence, which is on a cgroup further up.
func admit(c container, nodes []*cdispecs.DeviceNode) error {
	dir, unified, err := deviceCgroup(c.pid)
	if err != nil || dir == "" {
		return err
	}
	if unified {
		return replacePrograms(dir, compile(slices.Concat(c.deviceRules, runcsOwnRules(), rulesFor(nodes))))
	}
	for _, node := range nodes {
		if err := os.WriteFile(filepath.Join(dir, "devices.allow"), fmt.Appendf(nil, "c %d:%d rw", node.Major, node.Minor), 0); err != nil {
			return err
		}
	}
	return nil
}

// deviceCgroup returns the directory of the cgroup that filters a process's
// devices, if one does. In a container the mount shows only part of the tree.
func deviceCgroup(pid int) (dir string, unified bool, err error) {
	listing, err := os.ReadFile(fmt.Sprintf("/proc/%d/cgroup", pid))
	if err != nil {
		return "", false, err
	}
	groups := map[string]string{}
	for line := range strings.Lines(string(listing)) {
		if fields := strings.SplitN(strings.TrimSuffix(line, "\n"), ":", 3); len(fields) == 3 {
			groups[fields[1]] = fields[2]
		}
	}
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter("/sys/fs/cgroup"))
	// The last mount on a path is the one in sight.
	for _, mount := range slices.Backward(mounts) {
		controller := "devices"
		if unified = mount.FSType == "cgroup2" && mount.Mountpoint == "/sys/fs/cgroup"; unified {
			controller = ""
		} else if mount.FSType != "cgroup" || !slices.Contains(strings.Split(mount.VFSOptions, ","), controller) {
			continue
		}
		below, err := filepath.Rel(mount.Root, groups[controller])
		if err != nil || !filepath.IsLocal(below) {
			return "", false, fmt.Errorf("cgroup %q is outside the mount at %s", groups[controller], mount.Mountpoint)
		}
		return filepath.Join(mount.Mountpoint, below), unified, nil
	}
	return "", false, err
}

// replacePrograms replaces all of the cgroup's programs, each of which can refuse
// an open. They cannot be extended: a hardened kernel does not show them.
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
	return group.Replace(attached, "", instructions)
}
