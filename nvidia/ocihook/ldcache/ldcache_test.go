package ldcache

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// ldconfig runs the host's ldconfig. Outside CI, it skips the test if ldconfig is not installed.
func ldconfig(t *testing.T, args ...string) string {
	t.Helper()
	if _, err := os.Stat("/sbin/ldconfig"); err != nil && os.Getenv("CI") == "" {
		t.Skip(err)
	}
	output, err := exec.CommandContext(t.Context(), "/sbin/ldconfig", args...).Output()
	require.NoError(t, err)
	return string(output)
}

// listEntries returns the entries that "ldconfig -p" prints for a cache file.
func listEntries(t *testing.T, data []byte) []string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "cache")
	require.NoError(t, os.WriteFile(path, data, 0o600))
	lines := strings.Split(ldconfig(t, "-p", "-C", path), "\n")
	return slices.DeleteFunc(lines, func(line string) bool { return !strings.Contains(line, " => ") })
}

// generateCache runs ldconfig to create the cache for a temporary root. The root has two copies
// of the host's libm, one of them in a glibc-hwcaps directory for newer processors.
func generateCache(t *testing.T, format string) []byte {
	t.Helper()
	root := t.TempDir()
	library, err := os.ReadFile(hostLibm(t).Path)
	require.NoError(t, err)
	for _, dir := range []string{"opt", "opt/glibc-hwcaps/x86-64-v3"} {
		require.NoError(t, os.MkdirAll(filepath.Join(root, dir), 0o755))
		require.NoError(t, os.WriteFile(filepath.Join(root, dir, "libm.so.6"), library, 0o644))
	}
	ldconfig(t, "-r", root, "-X", "-i", "-c", format, "-C", "/cache", "/opt")
	data, err := os.ReadFile(filepath.Join(root, "cache"))
	require.NoError(t, err)
	return data
}

func hostCache(t *testing.T) Cache {
	t.Helper()
	ldconfig(t, "--version") // Skips the test on a host without glibc.
	data, err := os.ReadFile("/etc/ld.so.cache")
	require.NoError(t, err)
	cache, err := Parse(data)
	require.NoError(t, err)
	return cache
}

func hostLibm(t *testing.T) Entry {
	t.Helper()
	entries := hostCache(t).entries
	return entries[slices.IndexFunc(entries, func(entry Entry) bool { return entry.Name == "libm.so.6" })]
}

func TestParseAndBytesPreserveAllEntries(t *testing.T) {
	for _, format := range []string{"new", "compat"} {
		original := generateCache(t, format)
		cache, err := Parse(original)
		require.NoError(t, err, format)
		assert.Equal(t, listEntries(t, generateCache(t, "new")), listEntries(t, cache.Bytes()), format)
		assert.Contains(t, strings.Join(listEntries(t, cache.Bytes()), "\n"), `hwcap: "x86-64-v3"`)
	}
}

func TestPreferSortsLikeLdconfig(t *testing.T) {
	cache := hostCache(t)
	names := func() []string {
		var names []string
		for _, entry := range cache.entries {
			names = append(names, entry.Name)
		}
		return names
	}
	want := names()
	slices.Reverse(cache.entries)
	cache.Prefer()
	assert.Equal(t, want, names())
}

func TestPreferPutsAnEntryFirstWithoutDuplicatingIt(t *testing.T) {
	imageEntry := Entry{Name: "libcuda.so.1", Path: "/image/libcuda.so.1"}
	driverEntry := Entry{Name: "libcuda.so.1", Path: "/driver/libcuda.so.1"}
	cache := Cache{entries: []Entry{imageEntry, driverEntry}}
	cache.Prefer(driverEntry)
	assert.Equal(t, []Entry{driverEntry, imageEntry}, cache.entries)
}

func TestDescribeAgreesWithLdconfig(t *testing.T) {
	want := hostLibm(t)
	data, err := os.ReadFile(want.Path)
	require.NoError(t, err)
	got, hasSoname := Describe(bytes.NewReader(data), filepath.Dir(want.Path))
	require.True(t, hasSoname)
	assert.Equal(t, Entry{Name: want.Name, Path: want.Path, Flags: want.Flags}, got)

	_, hasSoname = Describe(strings.NewReader("#!/bin/sh"), "/lib")
	assert.False(t, hasSoname)
}

// FuzzParse checks that any input is either rejected or survives a round trip. The file comes from an untrusted image.
func FuzzParse(f *testing.F) {
	seed := Cache{entries: []Entry{{Name: "liba.so.1", Path: "/lib/liba.so.1"}}, hwcaps: []string{"v3"}}
	valid := seed.Bytes()
	// Truncate and corrupt the file at every byte.
	for i := range valid {
		f.Add(valid[:i])
		f.Add(slices.Concat(valid[:i], []byte{0xff}, valid[i+1:]))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		cache, err := Parse(data)
		if err != nil {
			assert.Zero(t, cache)
			return
		}
		reparsed, err := Parse(cache.Bytes())
		require.NoError(t, err)
		assert.Equal(t, cache, reparsed)
	})
}
