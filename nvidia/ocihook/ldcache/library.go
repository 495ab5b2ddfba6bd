package ldcache

import (
	"debug/elf"
	"io"
	"path"
)

// The loader passes over an entry whose flags are not those of its own ABI.
const (
	flagGlibc = 0x0003
	flagAMD64 = 0x0300
	flagPPC64 = 0x0500
	flagARM64 = 0x0a00
)

// Describe returns the entry that ldconfig would make for the library in a
// directory: under its soname, which must be a file or a link there.
func Describe(library io.ReaderAt, dir string) (entry Entry, hasSoname bool) {
	file, err := elf.NewFile(library)
	if err != nil {
		return Entry{}, false
	}
	sonames, _ := file.DynString(elf.DT_SONAME)
	if len(sonames) != 1 || sonames[0] != path.Base(sonames[0]) {
		return Entry{}, false
	}
	abi := map[elf.Machine]uint32{elf.EM_X86_64: flagAMD64, elf.EM_PPC64: flagPPC64, elf.EM_AARCH64: flagARM64}[file.Machine]
	return Entry{Name: sonames[0], Path: path.Join(dir, sonames[0]), Flags: flagGlibc | abi}, true
}
