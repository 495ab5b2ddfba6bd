package ocihook

import (
	"slices"
	"strings"

	"github.com/cilium/ebpf/asm"
	specs "github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
	cdispecs "tags.cncf.io/container-device-interface/specs-go"
)

func allowCharacter(major, minor int64) specs.LinuxDeviceCgroup {
	return specs.LinuxDeviceCgroup{Allow: true, Type: "c", Major: &major, Minor: &minor, Access: "rwm"}
}

// runcsOwnRules are what runc adds to those of every spec: mknod, the standard
// devices, terminals and tun.
func runcsOwnRules() []specs.LinuxDeviceCgroup {
	rules := []specs.LinuxDeviceCgroup{{Allow: true, Access: "m"}}
	for _, device := range [][2]int64{{1, 3}, {1, 5}, {1, 7}, {1, 8}, {1, 9}, {5, 0}, {5, 2}, {136, -1}, {10, 200}} {
		rules = append(rules, allowCharacter(device[0], device[1]))
	}
	return rules
}

func rulesFor(nodes []*cdispecs.DeviceNode) (rules []specs.LinuxDeviceCgroup) {
	for _, node := range nodes {
		rules = append(rules, allowCharacter(node.Major, node.Minor))
	}
	return rules
}

// compile returns a device program in which the last rule that matches decides.
//
// DeviceFilter in containerd/cgroups is no substitute. It lets an allow rule match on any
// single access bit, and it would link D-Bus and logrus into the hook.
func compile(rules []specs.LinuxDeviceCgroup) (program asm.Instructions) {
	for _, rule := range slices.Backward(rules) {
		block := tests(rule)
		verdict := int32(0)
		if rule.Allow {
			verdict = 1
		}
		block = append(block, asm.Mov.Imm(asm.R0, verdict), asm.Return())
		for i := range block[:len(block)-1] {
			if block[i].OpCode.Class().IsJump() {
				block[i].Offset = int16(len(block) - i - 1)
			}
		}
		program = append(program, block...)
	}
	return append(program, asm.Mov.Imm(asm.R0, 0), asm.Return())
}

// tests returns code whose jumps are taken if the rule does not match. The
// argument is a struct bpf_cgroup_dev_ctx: (access<<16 | type), major and minor.
func tests(rule specs.LinuxDeviceCgroup) (code asm.Instructions) {
	// Each loads afresh, or the verifier would follow what it knows into every later branch.
	test := func(offset int16, mask int32, miss asm.JumpOp, value int64) {
		code = append(code, asm.LoadMem(asm.R2, asm.R1, offset, asm.Word), asm.And.Imm(asm.R2, mask),
			asm.Instruction{OpCode: miss.Op(asm.ImmSource), Dst: asm.R2, Constant: value})
	}
	if kind, named := map[string]int64{"b": unix.BPF_DEVCG_DEV_BLOCK, "c": unix.BPF_DEVCG_DEV_CHAR}[rule.Type]; named {
		test(0, 0xffff, asm.JNE, kind)
	}
	for i, number := range []*int64{rule.Major, rule.Minor} {
		if number != nil && *number >= 0 {
			test(int16(4+4*i), -1, asm.JNE, *number)
		}
	}
	var named, others int32
	for letter, bit := range map[string]int32{"r": unix.BPF_DEVCG_ACC_READ, "w": unix.BPF_DEVCG_ACC_WRITE, "m": unix.BPF_DEVCG_ACC_MKNOD} {
		if strings.Contains(rule.Access, letter) {
			named |= bit << 16
		} else {
			others |= bit << 16
		}
	}
	// To allow, a rule must name all that is asked for; to deny, any of it.
	if rule.Allow {
		test(0, others, asm.JNE, 0)
	} else {
		test(0, named, asm.JEq, 0)
	}
	return code
}
