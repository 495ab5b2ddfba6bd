package oci

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"
	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
	cdispecs "tags.cncf.io/container-device-interface/specs-go"
)

// admit adds devices to those that runc has let a nested container open. It
// cannot open the fence, which is on a cgroup further up.
func admit(pid int, nodes []*cdispecs.DeviceNode) error {
	dir, unified, err := deviceCgroup(pid)
	if err != nil || dir == "" {
		return err
	}
	if unified {
		return admitV2(dir, nodes)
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

// admitV2 replaces each of the cgroup's programs, all of which must agree to an open.
func admitV2(dir string, nodes []*cdispecs.DeviceNode) error {
	group, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer group.Close()
	target := int(group.Fd())
	attached, err := link.QueryPrograms(link.QueryOptions{Target: target, Attach: ebpf.AttachCGroupDevice})
	if err != nil {
		return err
	}
	// Before Linux 5.11 programs count against this limit.
	_ = unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: unix.RLIM_INFINITY, Max: unix.RLIM_INFINITY})
	for _, program := range attached.Programs {
		if err := widen(target, program.ID, nodes); err != nil {
			return err
		}
	}
	return nil
}

func widen(target int, id ebpf.ProgramID, nodes []*cdispecs.DeviceNode) error {
	narrow, err := ebpf.NewProgramFromID(id)
	if err != nil {
		return err
	}
	defer narrow.Close()
	info, err := narrow.Info()
	if err != nil {
		return err
	}
	earlier, err := info.Instructions()
	if err != nil {
		return err
	}
	if len(earlier) == 0 {
		return errors.New("the kernel does not show runc's device program")
	}
	wide, err := ebpf.NewProgram(&ebpf.ProgramSpec{Type: ebpf.CGroupDevice, Instructions: append(allowing(nodes), earlier...)})
	if err != nil {
		return err
	}
	defer wide.Close()
	err = link.RawAttachProgram(link.RawAttachProgramOptions{Target: target, Program: wide, Attach: ebpf.AttachCGroupDevice, Flags: unix.BPF_F_ALLOW_MULTI})
	if err != nil {
		return err
	}
	return link.RawDetachProgram(link.RawDetachProgramOptions{Target: target, Program: narrow, Attach: ebpf.AttachCGroupDevice})
}

// allowing returns instructions that allow the nodes, and for any other device
// run on with the argument, a struct bpf_cgroup_dev_ctx, still in R1.
func allowing(nodes []*cdispecs.DeviceNode) asm.Instructions {
	const kind, major, minor = asm.R2, asm.R3, asm.R4
	unless := func(register asm.Register, value int64, skip int16) asm.Instruction {
		return asm.Instruction{OpCode: asm.JNE.Op(asm.ImmSource), Dst: register, Constant: value, Offset: skip}
	}
	var program asm.Instructions
	for _, node := range nodes {
		// Loaded afresh, or the verifier would follow what it knows into every later branch.
		program = append(program,
			asm.LoadMem(kind, asm.R1, 0, asm.Word),
			asm.And.Imm(kind, 0xffff),
			asm.LoadMem(major, asm.R1, 4, asm.Word),
			asm.LoadMem(minor, asm.R1, 8, asm.Word),
			unless(kind, unix.BPF_DEVCG_DEV_CHAR, 4),
			unless(major, node.Major, 3),
			unless(minor, node.Minor, 2),
			asm.Mov.Imm(asm.R0, 1),
			asm.Return(),
		)
	}
	return program
}
