package ldcache

import (
	"debug/elf"
	"io"
	"path"
)

// Values for Entry.Flags. The dynamic loader ignores an entry whose flags do not match its own ABI.
const (
	flagGlibc = 0x0003
	flagAMD64 = 0x0300
	flagPPC64 = 0x0500
	flagARM64 = 0x0a00
)

// Describe returns the entry that ldconfig would create for a library in dir. The entry refers to
// the library by its soname, so the caller must ensure that dir has a file or symlink of that name.
// hasSoname is false if the library is not an ELF file with exactly one soname that is a plain file name.
func Describe(library io.ReaderAt, dir string) (entry Entry, hasSoname bool) {
	file, err := elf.NewFile(library)
	if err != nil {
		return Entry{}, false
	}
	sonames, _ := file.DynString(elf.DT_SONAME)
	if len(sonames) != 1 || sonames[0] != path.Base(sonames[0]) {
		return Entry{}, false
	}
	soname := sonames[0]
	return Entry{Name: soname, Path: path.Join(dir, soname), Flags: flagGlibc | architectureFlag(file.Machine)}, true
}

func architectureFlag(machine elf.Machine) uint32 {
	switch machine {
	case elf.EM_X86_64:
		return flagAMD64
	case elf.EM_PPC64:
		return flagPPC64
	case elf.EM_AARCH64:
		return flagARM64
	default:
		return 0
	}
}
