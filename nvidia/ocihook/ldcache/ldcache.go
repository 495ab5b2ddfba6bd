// Package ldcache reads and writes glibc's /etc/ld.so.cache. ldconfig would do
// it, but the image's own cannot be trusted, a musl image has none, and any
// would parse every library of the image as root.
package ldcache

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"slices"
	"strings"
)

const (
	magic = "glibc-ld.so.cache1.1"
	// oldMagic starts the table that ldconfig put first before glibc 2.32.
	oldMagic                    = "ld.so-1.7.0"
	oldHeaderSize, oldEntrySize = 16, 12

	extensionMagic = 0xeaa42174
	// hwcapsSection names the subdirectories of glibc-hwcaps that entries refer to.
	hwcapsSection = 1

	// maxString is PATH_MAX.
	maxString = 4096
)

var errMalformed = errors.New("not a cache that glibc's loader reads")

// The file's structures. Offsets of strings count from the header.
type (
	header struct {
		Magic                [len(magic)]byte
		Entries, StringsSize uint32
		// The byte order is left unstated, which means the machine's.
		_         uint32
		Extension uint32
		_         [3]uint32
	}
	record struct {
		Flags, Name, Path, OSVersion uint32
		HWCap                        uint64
	}
	extension struct{ Magic, Sections uint32 }
	section   struct{ Tag, Flags, Offset, Size uint32 }
)

// Entry tells the loader where a library is.
type Entry struct {
	Name, Path string
	// Flags is the ABI.
	Flags uint32

	osVersion uint32
	hwcap     uint64
}

// Cache is the content of the file. The zero value is an empty one.
type Cache struct {
	entries []Entry
	hwcaps  []string
}

// decoder reads from a file that may be cut or corrupt anywhere.
type decoder struct {
	data []byte
	// base is where the header is.
	base uint64
	// budget bounds the strings, which any number of entries may share.
	budget int
	failed bool
}

func (d *decoder) read(offset uint64, into any) {
	_, err := binary.Decode(d.data[min(offset, uint64(len(d.data))):], binary.NativeEndian, into)
	d.failed = d.failed || err != nil
}

func (d *decoder) string(offset uint32) string {
	rest := d.data[min(d.base+uint64(offset), uint64(len(d.data))):]
	text, _, ended := bytes.Cut(rest[:min(len(rest), maxString)], []byte{0})
	d.budget -= len(text)
	d.failed = d.failed || !ended || d.budget < 0
	return string(text)
}

// table reads count values, where the file has room for that many.
func table[T any](d *decoder, offset uint64, count uint32) []T {
	if uint64(count)*uint64(binary.Size(new(T))) > uint64(len(d.data)) {
		d.failed = true
		return nil
	}
	values := make([]T, count)
	d.read(offset, values)
	return values
}

// Parse reads a cache.
func Parse(data []byte) (Cache, error) {
	d := &decoder{data: data, budget: 4 * len(data)}
	if bytes.HasPrefix(data, []byte(oldMagic)) {
		var count uint32
		d.read(oldHeaderSize-4, &count)
		d.base = (oldHeaderSize + uint64(count)*oldEntrySize + 7) &^ 7
	}
	var head header
	if d.read(d.base, &head); string(head.Magic[:]) != magic {
		return Cache{}, errMalformed
	}
	var cache Cache
	for _, r := range table[record](d, d.base+uint64(binary.Size(head)), head.Entries) {
		if !d.failed {
			cache.entries = append(cache.entries, Entry{d.string(r.Name), d.string(r.Path), r.Flags, r.OSVersion, r.HWCap})
		}
	}
	if head.Extension != 0 {
		cache.hwcaps = d.hwcaps(uint64(head.Extension))
	}
	if d.failed {
		return Cache{}, errMalformed
	}
	return cache, nil
}

// hwcaps reads the extension, whose own offsets count from the start of the file.
func (d *decoder) hwcaps(offset uint64) (names []string) {
	var head extension
	d.read(offset, &head)
	sections := table[section](d, offset+uint64(binary.Size(head)), head.Sections)
	if i := slices.IndexFunc(sections, func(s section) bool { return s.Tag == hwcapsSection }); i >= 0 {
		for _, name := range table[uint32](d, uint64(sections[i].Offset), sections[i].Size/4) {
			if !d.failed {
				names = append(names, d.string(name))
			}
		}
	}
	return names
}

// Prefer adds entries, ahead of any that have the same name.
func (c *Cache) Prefer(entries ...Entry) {
	kept := slices.DeleteFunc(c.entries, func(entry Entry) bool { return slices.Contains(entries, entry) })
	c.entries = slices.Concat(entries, kept)
	// The loader's binary search wants them in falling order.
	slices.SortStableFunc(c.entries, func(a, b Entry) int { return compareNames(b.Name, a.Name) })
}

// compareNames is the loader's order: runs of digits compare as numbers, and
// come after all other characters.
func compareNames(a, b string) int {
	for a != "" && b != "" {
		digitsA, digitsB := leadingDigits(a), leadingDigits(b)
		order := cmp.Compare(min(len(digitsA), 1), min(len(digitsB), 1))
		if order == 0 && digitsA == "" {
			order = cmp.Compare(a[0], b[0])
		} else if order == 0 {
			numberA, numberB := strings.TrimLeft(digitsA, "0"), strings.TrimLeft(digitsB, "0")
			order = cmp.Or(cmp.Compare(len(numberA), len(numberB)), cmp.Compare(numberA, numberB))
		}
		if order != 0 {
			return order
		}
		a, b = a[max(len(digitsA), 1):], b[max(len(digitsB), 1):]
	}
	return cmp.Compare(len(a), len(b))
}

func leadingDigits(text string) string {
	return text[:len(text)-len(strings.TrimLeft(text, "0123456789"))]
}

// Bytes returns the file, in the format that every glibc since 2.2 reads.
func (c *Cache) Bytes() []byte {
	head := header{Magic: [len(magic)]byte([]byte(magic)), Entries: uint32(len(c.entries))}
	stringsAt := uint32(binary.Size(head) + len(c.entries)*binary.Size(record{}))
	var texts []byte
	store := func(text string) uint32 {
		offset := stringsAt + uint32(len(texts))
		texts = append(append(texts, text...), 0)
		return offset
	}
	records := make([]record, len(c.entries))
	for i, entry := range c.entries {
		records[i] = record{entry.Flags, store(entry.Name), store(entry.Path), entry.osVersion, entry.hwcap}
	}
	hwcaps := make([]uint32, len(c.hwcaps))
	for i, name := range c.hwcaps {
		hwcaps[i] = store(name)
	}
	texts = append(texts, make([]byte, -len(texts)&3)...)
	head.StringsSize = uint32(len(texts))
	head.Extension = stringsAt + head.StringsSize
	hwcapsAt := head.Extension + uint32(binary.Size(extension{})+binary.Size(section{}))

	var file []byte
	for _, part := range []any{head, records, texts, extension{extensionMagic, 1}, section{hwcapsSection, 0, hwcapsAt, 4 * uint32(len(hwcaps))}, hwcaps} {
		// It fails only on a type of no fixed size.
		file, _ = binary.Append(file, binary.NativeEndian, part)
	}
	return file
}
