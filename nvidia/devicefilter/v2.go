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

// programName tells the fence from runc's and systemd's programs.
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
	var earlier []ebpf.ProgramID
	for _, id := range attached {
		own, err := isOwnProgram(id)
		if err != nil {
			return fmt.Errorf("inspect device program %d: %w", id, err)
		}
		if own {
			earlier = append(earlier, id)
		}
	}
	return group.Replace(earlier, programName, p.instructions())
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

// instructions compiles the policy. The program's argument is a struct
// bpf_cgroup_dev_ctx: three words, (access<<16 | type), major and minor.
// It allows mknod, as the v1 rules must: a node is useless without an open.
func (p Policy) instructions() asm.Instructions {
	const (
		kind, access, major, minor = asm.R2, asm.R3, asm.R4, asm.R5
		allow, deny                = "allow", "deny"
	)
	program := asm.Instructions{
		asm.LoadMem(kind, asm.R1, 0, asm.Word),
		asm.LoadMem(major, asm.R1, 4, asm.Word),
		asm.LoadMem(minor, asm.R1, 8, asm.Word),
		asm.Mov.Reg(access, kind),
		asm.And.Imm(kind, 0xffff),
		asm.JNE.Imm(kind, unix.BPF_DEVCG_DEV_CHAR, allow),
		asm.And.Imm(access, (unix.BPF_DEVCG_ACC_READ|unix.BPF_DEVCG_ACC_WRITE)<<16),
		asm.JEq.Imm(access, 0, allow),
	}
	// Each test jumps to its verdict on a match, and else runs on to the next.
	label := func() string { return fmt.Sprintf("test-%d", len(program)) }
	test := func(wanted, first, last uint32, verdict string) {
		miss := label()
		program = append(program,
			asm.JNE.Imm(major, int32(wanted), miss),
			asm.JLT.Imm(minor, int32(first), miss),
			asm.JLE.Imm(minor, int32(last), verdict),
			asm.Mov.Imm(asm.R0, 0).WithSymbol(miss),
		)
	}
	for _, granted := range p.granted {
		test(granted.major, granted.minor, granted.minor, allow)
	}
	for _, guarded := range p.restricted {
		test(guarded.major, 0, guarded.last, deny)
	}
	return append(program,
		asm.Mov.Imm(asm.R0, 1).WithSymbol(allow),
		asm.Return(),
		asm.Mov.Imm(asm.R0, 0).WithSymbol(deny),
		asm.Return(),
	)
}
