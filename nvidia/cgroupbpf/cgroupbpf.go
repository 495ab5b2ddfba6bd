// Package cgroupbpf replaces the BPF device programs of a cgroup v2 group.
// Both the shim and gpuguard-hook use it.
package cgroupbpf

import (
	"errors"
	"fmt"
	"os"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"
)

// Group is an open cgroup directory.
type Group struct {
	dir *os.File
}

// Open opens the cgroup at path. The caller must close the result.
func Open(path string) (Group, error) {
	dir, err := os.Open(path)
	return Group{dir: dir}, err
}

// Close closes the directory. The attached programs stay attached.
func (g Group) Close() error { return g.dir.Close() }

func (g Group) fd() int { return int(g.dir.Fd()) }

// Programs lists the device programs that are attached directly to the cgroup.
func (g Group) Programs() ([]ebpf.ProgramID, error) {
	result, err := link.QueryPrograms(link.QueryOptions{Target: g.fd(), Attach: ebpf.AttachCGroupDevice})
	if err != nil {
		return nil, fmt.Errorf("list device programs: %w", err)
	}
	ids := make([]ebpf.ProgramID, len(result.Programs))
	for i, program := range result.Programs {
		ids[i] = program.ID
	}
	return ids, nil
}

// Program is a device program to attach.
type Program struct {
	Name         string
	Instructions asm.Instructions
	// Replaces reports whether this program takes the place of an attached program.
	Replaces func(ebpf.ProgramID) (bool, error)
}

// Replace attaches a new device program, and then detaches those of the attached programs that
// it replaces. In that order the cgroup is never without a filter, and an error about an old
// program leaves the new program attached.
func (g Group) Replace(attached []ebpf.ProgramID, replacement Program) error {
	program, err := load(replacement.Name, replacement.Instructions)
	if err != nil {
		return fmt.Errorf("load device program: %w", err)
	}
	defer program.Close()
	// A plain attachment, unlike a link, outlives this process. With ALLOW_MULTI,
	// programs attached further down can only narrow it.
	err = link.RawAttachProgram(link.RawAttachProgramOptions{
		Target:  g.fd(),
		Program: program,
		Attach:  ebpf.AttachCGroupDevice,
		Flags:   unix.BPF_F_ALLOW_MULTI,
	})
	if err != nil {
		return fmt.Errorf("attach device program: %w", err)
	}
	for _, id := range attached {
		replaced, err := replacement.Replaces(id)
		if err != nil {
			return fmt.Errorf("inspect device program %d: %w", id, err)
		}
		if !replaced {
			continue
		}
		if err := g.detach(id); err != nil {
			return fmt.Errorf("detach the earlier device program: %w", err)
		}
	}
	return nil
}

func load(name string, instructions asm.Instructions) (*ebpf.Program, error) {
	// Before Linux 5.11 all of root's programs count against RLIMIT_MEMLOCK. The
	// limit is restored afterwards, because containers inherit it from the shim.
	unlimited := unix.Rlimit{Cur: unix.RLIM_INFINITY, Max: unix.RLIM_INFINITY}
	var previous unix.Rlimit
	if err := unix.Prlimit(0, unix.RLIMIT_MEMLOCK, &unlimited, &previous); err == nil {
		defer func() { _ = unix.Prlimit(0, unix.RLIMIT_MEMLOCK, &previous, nil) }()
	}
	return ebpf.NewProgram(&ebpf.ProgramSpec{Name: name, Type: ebpf.CGroupDevice, Instructions: instructions})
}

func (g Group) detach(id ebpf.ProgramID) error {
	program, err := ebpf.NewProgramFromID(id)
	// A program that no longer exists is already detached.
	if errors.Is(err, os.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	defer program.Close()
	return link.RawDetachProgram(link.RawDetachProgramOptions{Target: g.fd(), Program: program, Attach: ebpf.AttachCGroupDevice})
}
