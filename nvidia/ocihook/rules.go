package ocihook

import (
	"slices"
	"strings"

	"github.com/cilium/ebpf/asm"
	specs "github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
	cdispecs "tags.cncf.io/container-device-interface/specs-go"
)

// anyMinor in a rule matches every minor.
const anyMinor = -1

// A device program receives a pointer to a struct bpf_cgroup_dev_ctx in register R1.
// These are the offsets of its 32-bit fields.
const (
	accessTypeOffset = 0 // holds (access << accessShift) | device type
	majorOffset      = 4
	minorOffset      = 8
)

// Masks for the fields of struct bpf_cgroup_dev_ctx.
const (
	accessShift = 16

	typeMask       = 1<<accessShift - 1
	readMask       = unix.BPF_DEVCG_ACC_READ << accessShift
	writeMask      = unix.BPF_DEVCG_ACC_WRITE << accessShift
	mknodMask      = unix.BPF_DEVCG_ACC_MKNOD << accessShift
	allAccessMask  = readMask | writeMask | mknodMask
	wholeFieldMask = -1
)

// Return values of a device program.
const (
	verdictDeny  = 0
	verdictAllow = 1
)

func allowCharDevice(major, minor int64) specs.LinuxDeviceCgroup {
	return specs.LinuxDeviceCgroup{Allow: true, Type: "c", Major: &major, Minor: &minor, Access: "rwm"}
}

// runcDefaultRules returns the device rules that runc adds to the rules of every spec.
func runcDefaultRules() []specs.LinuxDeviceCgroup {
	return []specs.LinuxDeviceCgroup{
		{Allow: true, Access: "m"},     // mknod of any device
		allowCharDevice(1, 3),          // /dev/null
		allowCharDevice(1, 5),          // /dev/zero
		allowCharDevice(1, 7),          // /dev/full
		allowCharDevice(1, 8),          // /dev/random
		allowCharDevice(1, 9),          // /dev/urandom
		allowCharDevice(5, 0),          // /dev/tty
		allowCharDevice(5, 2),          // /dev/ptmx
		allowCharDevice(136, anyMinor), // /dev/pts/*
		allowCharDevice(10, 200),       // /dev/net/tun
	}
}

// allowRules returns a rule that allows each device node.
func allowRules(nodes []*cdispecs.DeviceNode) []specs.LinuxDeviceCgroup {
	var rules []specs.LinuxDeviceCgroup
	for _, node := range nodes {
		rules = append(rules, allowCharDevice(node.Major, node.Minor))
	}
	return rules
}

// compile returns a BPF device program in which the last matching rule decides.
// If no rule matches, the program denies access.
//
// DeviceFilter in containerd/cgroups cannot be used instead. It lets an allow rule match if
// any single access bit matches, and it would link D-Bus and logrus into the hook.
func compile(rules []specs.LinuxDeviceCgroup) asm.Instructions {
	var program asm.Instructions
	for _, rule := range slices.Backward(rules) {
		program = append(program, compileRule(rule)...)
	}
	return append(program, asm.Mov.Imm(asm.R0, verdictDeny), asm.Return())
}

// compileRule returns a block of instructions that returns the rule's verdict if the
// rule matches. Otherwise execution continues after the block.
func compileRule(rule specs.LinuxDeviceCgroup) asm.Instructions {
	verdict := int32(verdictDeny)
	if rule.Allow {
		verdict = verdictAllow
	}
	block := append(compileConditions(rule), asm.Mov.Imm(asm.R0, verdict), asm.Return())

	// Point every jump to the first instruction after the block. Offsets are relative to the
	// next instruction. The final return is excluded, because it also belongs to the jump class.
	for i := range block[:len(block)-1] {
		if block[i].OpCode.Class().IsJump() {
			block[i].Offset = int16(len(block) - i - 1)
		}
	}
	return block
}

// compileConditions returns instructions that jump if the rule does not match the
// request. The caller must set the offsets of the jumps.
func compileConditions(rule specs.LinuxDeviceCgroup) asm.Instructions {
	var code asm.Instructions
	switch rule.Type {
	case "b":
		code = append(code, jumpIf(accessTypeOffset, typeMask, asm.JNE, unix.BPF_DEVCG_DEV_BLOCK)...)
	case "c":
		code = append(code, jumpIf(accessTypeOffset, typeMask, asm.JNE, unix.BPF_DEVCG_DEV_CHAR)...)
	}

	// A missing or negative number matches every device.
	if rule.Major != nil && *rule.Major >= 0 {
		code = append(code, jumpIf(majorOffset, wholeFieldMask, asm.JNE, *rule.Major)...)
	}
	if rule.Minor != nil && *rule.Minor >= 0 {
		code = append(code, jumpIf(minorOffset, wholeFieldMask, asm.JNE, *rule.Minor)...)
	}

	ruleAccess := accessMask(rule.Access)
	if rule.Allow {
		// An allow rule matches only if it lists every kind of access that is requested.
		return append(code, jumpIf(accessTypeOffset, allAccessMask&^ruleAccess, asm.JNE, 0)...)
	}
	// A deny rule matches if it lists any kind of access that is requested.
	return append(code, jumpIf(accessTypeOffset, ruleAccess, asm.JEq, 0)...)
}

// jumpIf returns instructions that load a field of struct bpf_cgroup_dev_ctx, apply a mask,
// and jump if the comparison with value is true.
//
// Each comparison loads the field again. If a register were reused, the BPF verifier would
// carry what it has inferred about that register into every later branch.
func jumpIf(fieldOffset int16, mask int32, comparison asm.JumpOp, value int64) asm.Instructions {
	return asm.Instructions{
		asm.LoadMem(asm.R2, asm.R1, fieldOffset, asm.Word),
		asm.And.Imm(asm.R2, mask),
		{OpCode: comparison.Op(asm.ImmSource), Dst: asm.R2, Constant: value},
	}
}

// accessMask converts the access string of a rule, such as "rwm", to a mask.
func accessMask(access string) int32 {
	var mask int32
	if strings.Contains(access, "r") {
		mask |= readMask
	}
	if strings.Contains(access, "w") {
		mask |= writeMask
	}
	if strings.Contains(access, "m") {
		mask |= mknodMask
	}
	return mask
}
