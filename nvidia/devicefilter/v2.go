package devicefilter

import (
	"errors"
	"fmt"
	"os"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"
)

// programName tells the fence from runc's and systemd's programs.
const programName = "gpuguard_fence"

func (p Policy) applyV2(dir string) error {
	group, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer group.Close()
	target := int(group.Fd())

	earlier, err := link.QueryPrograms(link.QueryOptions{Target: target, Attach: ebpf.AttachCGroupDevice})
	if err != nil {
		return fmt.Errorf("list device programs: %w", err)
	}
	program, err := p.load()
	if err != nil {
		return fmt.Errorf("load device program: %w", err)
	}
	defer program.Close()
	// A plain attachment, unlike a link, outlives the shim. With ALLOW_MULTI,
	// programs attached further down can only narrow it.
	err = link.RawAttachProgram(link.RawAttachProgramOptions{
		Target:  target,
		Program: program,
		Attach:  ebpf.AttachCGroupDevice,
		Flags:   unix.BPF_F_ALLOW_MULTI,
	})
	if err != nil {
		return fmt.Errorf("attach device program: %w", err)
	}
	// Only now, so that the cgroup is never without a fence.
	for _, attached := range earlier.Programs {
		if err := detachIfFence(target, attached.ID); err != nil {
			return fmt.Errorf("detach the earlier fence: %w", err)
		}
	}
	return nil
}

func (p Policy) load() (*ebpf.Program, error) {
	// Before Linux 5.11 all of root's programs count against this limit. It is
	// put back because containers inherit it.
	var limit unix.Rlimit
	if unix.Prlimit(0, unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: unix.RLIM_INFINITY, Max: unix.RLIM_INFINITY}, &limit) == nil {
		defer func() { _ = unix.Prlimit(0, unix.RLIMIT_MEMLOCK, &limit, nil) }()
	}
	return ebpf.NewProgram(&ebpf.ProgramSpec{Name: programName, Type: ebpf.CGroupDevice, Instructions: p.instructions()})
}

func detachIfFence(target int, id ebpf.ProgramID) error {
	program, err := ebpf.NewProgramFromID(id)
	// SELinux can keep systemd's programs from us; ours it cannot.
	if errors.Is(err, os.ErrNotExist) || errors.Is(err, os.ErrPermission) {
		return nil
	}
	if err != nil {
		return err
	}
	defer program.Close()
	info, err := program.Info()
	if err != nil || info.Name != programName {
		return err
	}
	return link.RawDetachProgram(link.RawDetachProgramOptions{Target: target, Program: program, Attach: ebpf.AttachCGroupDevice})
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
	for _, guarded := range p.guarded {
		test(guarded.major, 0, guarded.last, deny)
	}
	return append(program,
		asm.Mov.Imm(asm.R0, 1).WithSymbol(allow),
		asm.Return(),
		asm.Mov.Imm(asm.R0, 0).WithSymbol(deny),
		asm.Return(),
	)
}
