// Package ldcache reads and writes glibc's /etc/ld.so.cache, so that the hook does not have
// to run ldconfig. The image's ldconfig cannot be trusted, a musl image has no ldconfig, and
// any ldconfig would parse every library of the image as root.
package ldcache

import (
	"cmp"
	"slices"
	"strings"
)

// Entry tells the dynamic loader where a library is.
type Entry struct {
	// Name is the name by which programs load the library.
	Name string
	Path string
	// Flags identifies the library's ABI.
	Flags uint32

	osVersion uint32
	hwcap     uint64
}

// Cache is the content of an ld.so.cache file. The zero value is an empty cache.
type Cache struct {
	entries []Entry
	// hwcaps lists the glibc-hwcaps subdirectories that entries refer to.
	hwcaps []string
}

// Prefer adds entries to the cache, ahead of existing entries with the same name.
// An existing entry that is identical to a new entry is removed.
func (c *Cache) Prefer(entries ...Entry) {
	kept := slices.DeleteFunc(c.entries, func(entry Entry) bool { return slices.Contains(entries, entry) })
	c.entries = slices.Concat(entries, kept)
	// The loader's binary search needs the entries in descending order.
	slices.SortStableFunc(c.entries, func(a, b Entry) int { return compareNames(b.Name, a.Name) })
}

// compareNames compares library names as the dynamic loader does: runs of digits are
// compared as numbers, and sort after all other characters.
func compareNames(a, b string) int {
	for a != "" && b != "" {
		digitsA := leadingDigits(a)
		digitsB := leadingDigits(b)
		switch {
		case digitsA != "" && digitsB != "":
			if order := compareNumbers(digitsA, digitsB); order != 0 {
				return order
			}
			a = a[len(digitsA):]
			b = b[len(digitsB):]
		case digitsA != "":
			return 1
		case digitsB != "":
			return -1
		case a[0] != b[0]:
			return cmp.Compare(a[0], b[0])
		default:
			a = a[1:]
			b = b[1:]
		}
	}
	return cmp.Compare(len(a), len(b))
}

// compareNumbers compares two decimal numbers of any length.
func compareNumbers(a, b string) int {
	a = strings.TrimLeft(a, "0")
	b = strings.TrimLeft(b, "0")
	if len(a) != len(b) {
		return cmp.Compare(len(a), len(b))
	}
	return cmp.Compare(a, b)
}

func leadingDigits(text string) string {
	rest := strings.TrimLeft(text, "0123456789")
	return text[:len(text)-len(rest)]
}
