package devicefilter

import (
	"errors"
	"fmt"
	"os"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"golang.org/x/sys/unix"

	"github.com/gpuguard/gpuguard/nvidia/cgroupbpf"
)

// programName distinguishes the fence's BPF program from the programs of runc and systemd.
const programName = "gpuguard_fence"

func (p Policy) applyV2(dir string) error {
	group, err := cgroupbpf.Open(dir)
	if err != nil {
		return err
	}
	defer group.Close()
	attached, err := group.Programs()
	if err != nil {
		return err
	}

	return group.Replace(attached, cgroupbpf.Program{Name: programName, Instructions: p.instructions(), Replaces: isOwnProgram})
}

// isOwnProgram reports whether gpuguard attached the program.
func isOwnProgram(id ebpf.ProgramID) (bool, error) {
	program, err := ebpf.NewProgramFromID(id)
	// SELinux can deny access to systemd's programs, but not to gpuguard's own programs.
	if errors.Is(err, os.ErrNotExist) || errors.Is(err, os.ErrPermission) {
		return false, nil
	}
	if err != nil {
		return false, err
	}
	defer program.Close()
	info, err := program.Info()
	if err != nil {
		return false, err
	}
	return info.Name == programName, nil
}

// The layout of struct bpf_cgroup_dev_ctx, the argument of a device program. It has three 32-bit
// words: (access<<16 | type), major and minor.
const (
	accessTypeOffset = 0
	majorOffset      = 4
	minorOffset      = 8

	typeMask    = 0xffff
	accessShift = 16
)

// instructions compiles the policy to a BPF program. Like the v1 rules, the program allows mknod:
// a device node is useless if it cannot be opened.
func (p Policy) instructions() asm.Instructions {
	const (
		typeReg   = asm.R2
		accessReg = asm.R3
		majorReg  = asm.R4
		minorReg  = asm.R5

		allowLabel = "allow"
		denyLabel  = "deny"
	)
	// Allow anything other than reading or writing a character device.
	program := asm.Instructions{
		asm.LoadMem(typeReg, asm.R1, accessTypeOffset, asm.Word),
		asm.LoadMem(majorReg, asm.R1, majorOffset, asm.Word),
		asm.LoadMem(minorReg, asm.R1, minorOffset, asm.Word),
		asm.Mov.Reg(accessReg, typeReg),
		asm.And.Imm(typeReg, typeMask),
		asm.JNE.Imm(typeReg, unix.BPF_DEVCG_DEV_CHAR, allowLabel),
		asm.And.Imm(accessReg, (unix.BPF_DEVCG_ACC_READ|unix.BPF_DEVCG_ACC_WRITE)<<accessShift),
		asm.JEq.Imm(accessReg, 0, allowLabel),
	}

	// addRule appends instructions that jump to target if the device is in the given range,
	// and otherwise continue with the next rule.
	addRule := func(major, firstMinor, lastMinor uint32, target string) {
		noMatch := fmt.Sprintf("test-%d", len(program))
		program = append(program,
			asm.JNE.Imm(majorReg, int32(major), noMatch),
			asm.JLT.Imm(minorReg, int32(firstMinor), noMatch),
			asm.JLE.Imm(minorReg, int32(lastMinor), target),
			asm.Mov.Imm(asm.R0, 0).WithSymbol(noMatch),
		)
	}
	for _, granted := range p.granted {
		addRule(granted.major, granted.minor, granted.minor, allowLabel)
	}
	for _, restricted := range p.restricted {
		addRule(restricted.major, 0, restricted.last, denyLabel)
	}

	// A device that matches no rule is allowed.
	return append(program,
		asm.Mov.Imm(asm.R0, 1).WithSymbol(allowLabel),
		asm.Return(),
		asm.Mov.Imm(asm.R0, 0).WithSymbol(denyLabel),
		asm.Return(),
	)
}
