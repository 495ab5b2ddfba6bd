package ldcache

import (
	"bytes"
	"encoding/binary"
	"errors"
	"slices"
)

const (
	magic = "glibc-ld.so.cache1.1"

	// Before glibc 2.32, ldconfig wrote a table in an old format at the start of the file.
	// The header of the new format follows that table, aligned to headerAlignment.
	oldMagic        = "ld.so-1.7.0"
	oldCountOffset  = 12
	oldHeaderSize   = 16
	oldEntrySize    = 12
	headerAlignment = 8

	extensionMagic     = 0xeaa42174
	extensionAlignment = 4
	// hwcapsTag marks the extension section that lists the glibc-hwcaps subdirectories.
	// The section is an array of string offsets.
	hwcapsTag        = 1
	stringOffsetSize = 4

	// maxStringSize is PATH_MAX.
	maxStringSize = 4096
	// maxStringExpansion limits the total size of the decoded strings, as a multiple of the file size.
	maxStringExpansion = 4
)

var errMalformed = errors.New("malformed ld.so.cache")

// The binary structures of the file. The offsets of strings are relative to the header.
type (
	header struct {
		Magic       [len(magic)]byte
		EntryCount  uint32
		StringsSize uint32
		// This field can state the byte order. Zero means the machine's byte order.
		_               uint32
		ExtensionOffset uint32
		_               [3]uint32
	}
	record struct {
		Flags      uint32
		NameOffset uint32
		PathOffset uint32
		OSVersion  uint32
		HWCap      uint64
	}
	extension struct {
		Magic        uint32
		SectionCount uint32
	}
	section struct {
		Tag    uint32
		Flags  uint32
		Offset uint32
		Size   uint32
	}
)

// Parse decodes an ld.so.cache file. If the file is malformed, it returns an empty cache and an error.
func Parse(data []byte) (Cache, error) {
	d := &decoder{data: data, stringBudget: maxStringExpansion * len(data)}
	if bytes.HasPrefix(data, []byte(oldMagic)) {
		var oldCount uint32
		d.read(oldCountOffset, &oldCount)
		oldTableEnd := oldHeaderSize + uint64(oldCount)*oldEntrySize
		d.headerOffset = (oldTableEnd + headerAlignment - 1) &^ (headerAlignment - 1)
	}

	var head header
	d.read(d.headerOffset, &head)
	if string(head.Magic[:]) != magic {
		return Cache{}, errMalformed
	}

	var cache Cache
	recordsOffset := d.headerOffset + uint64(binary.Size(head))
	for _, r := range readArray[record](d, recordsOffset, head.EntryCount) {
		if d.failed {
			break
		}
		cache.entries = append(cache.entries, Entry{
			Name:      d.readString(r.NameOffset),
			Path:      d.readString(r.PathOffset),
			Flags:     r.Flags,
			osVersion: r.OSVersion,
			hwcap:     r.HWCap,
		})
	}
	if head.ExtensionOffset != 0 {
		cache.hwcaps = d.readHWCaps(uint64(head.ExtensionOffset))
	}
	if d.failed {
		return Cache{}, errMalformed
	}
	return cache, nil
}

// decoder reads from an untrusted file, which may be truncated or corrupt at any point.
type decoder struct {
	data         []byte
	headerOffset uint64
	// stringBudget is how many more bytes of strings may be decoded. Any number of entries can
	// share a string, so without a limit a small file could use a large amount of memory.
	stringBudget int
	// failed is set by the first invalid read, and stays set.
	failed bool
}

// dataFrom returns the data that starts at offset. It is empty if offset is past the end of the file.
func (d *decoder) dataFrom(offset uint64) []byte {
	return d.data[min(offset, uint64(len(d.data))):]
}

func (d *decoder) read(offset uint64, into any) {
	if _, err := binary.Decode(d.dataFrom(offset), binary.NativeEndian, into); err != nil {
		d.failed = true
	}
}

// readString reads a NUL-terminated string. The offset is relative to the header.
func (d *decoder) readString(offset uint32) string {
	rest := d.dataFrom(d.headerOffset + uint64(offset))
	text, _, terminated := bytes.Cut(rest[:min(len(rest), maxStringSize)], []byte{0})
	d.stringBudget -= len(text)
	if !terminated || d.stringBudget < 0 {
		d.failed = true
	}
	return string(text)
}

// readArray reads count values. It fails, before it allocates, if the file is too small to hold that many.
func readArray[T any](d *decoder, offset uint64, count uint32) []T {
	if uint64(count)*uint64(binary.Size(new(T))) > uint64(len(d.data)) {
		d.failed = true
		return nil
	}
	values := make([]T, count)
	d.read(offset, values)
	return values
}

// readHWCaps reads the names of the glibc-hwcaps subdirectories from the extension. The offsets
// of the extension and of its sections are relative to the start of the file, not to the header.
func (d *decoder) readHWCaps(extensionOffset uint64) []string {
	var ext extension
	d.read(extensionOffset, &ext)
	sections := readArray[section](d, extensionOffset+uint64(binary.Size(ext)), ext.SectionCount)
	i := slices.IndexFunc(sections, func(s section) bool { return s.Tag == hwcapsTag })
	if i < 0 {
		return nil
	}

	var names []string
	for _, nameOffset := range readArray[uint32](d, uint64(sections[i].Offset), sections[i].Size/stringOffsetSize) {
		if d.failed {
			break
		}
		names = append(names, d.readString(nameOffset))
	}
	return names
}

// Bytes encodes the cache in the format that every glibc since version 2.2 reads.
func (c *Cache) Bytes() []byte {
	stringsOffset := uint32(binary.Size(header{}) + len(c.entries)*binary.Size(record{}))
	var stringTable []byte
	addString := func(text string) uint32 {
		offset := stringsOffset + uint32(len(stringTable))
		stringTable = append(stringTable, text...)
		stringTable = append(stringTable, 0)
		return offset
	}

	records := make([]record, len(c.entries))
	for i, entry := range c.entries {
		records[i] = record{
			Flags:      entry.Flags,
			NameOffset: addString(entry.Name),
			PathOffset: addString(entry.Path),
			OSVersion:  entry.osVersion,
			HWCap:      entry.hwcap,
		}
	}
	hwcapOffsets := make([]uint32, len(c.hwcaps))
	for i, name := range c.hwcaps {
		hwcapOffsets[i] = addString(name)
	}
	for len(stringTable)%extensionAlignment != 0 {
		stringTable = append(stringTable, 0)
	}

	head := header{
		Magic:           [len(magic)]byte([]byte(magic)),
		EntryCount:      uint32(len(c.entries)),
		StringsSize:     uint32(len(stringTable)),
		ExtensionOffset: stringsOffset + uint32(len(stringTable)),
	}
	ext := extension{Magic: extensionMagic, SectionCount: 1}
	hwcapsSection := section{
		Tag:    hwcapsTag,
		Offset: head.ExtensionOffset + uint32(binary.Size(extension{})+binary.Size(section{})),
		Size:   stringOffsetSize * uint32(len(hwcapOffsets)),
	}

	var file []byte
	for _, part := range []any{head, records, stringTable, ext, hwcapsSection, hwcapOffsets} {
		// Append fails only for a type that has no fixed size.
		file, _ = binary.Append(file, binary.NativeEndian, part)
	}
	return file
}
