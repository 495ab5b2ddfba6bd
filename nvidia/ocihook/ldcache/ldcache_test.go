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

func ldconfig(t *testing.T, args ...string) string {
	t.Helper()
	if _, err := os.Stat("/sbin/ldconfig"); err != nil && os.Getenv("CI") == "" {
		t.Skip(err)
	}
	output, err := exec.CommandContext(t.Context(), "/sbin/ldconfig", args...).Output()
	require.NoError(t, err)
	return string(output)
}

// listed returns the entries that glibc's own tool finds in a cache.
func listed(t *testing.T, data []byte) []string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "cache")
	require.NoError(t, os.WriteFile(path, data, 0o600))
	lines := strings.Split(ldconfig(t, "-p", "-C", path), "\n")
	return slices.DeleteFunc(lines, func(line string) bool { return !strings.Contains(line, " => ") })
}

// generate has ldconfig make the cache of a root that has the machine's libm,
// also in a variant for newer processors.
func generate(t *testing.T, format string) []byte {
	t.Helper()
	root := t.TempDir()
	library, err := os.ReadFile(machinesLibm(t).Path)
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

func machinesCache(t *testing.T) Cache {
	t.Helper()
	ldconfig(t, "--version")
	data, err := os.ReadFile("/etc/ld.so.cache")
	require.NoError(t, err)
	cache, err := Parse(data)
	require.NoError(t, err)
	return cache
}

func machinesLibm(t *testing.T) Entry {
	t.Helper()
	entries := machinesCache(t).entries
	return entries[slices.IndexFunc(entries, func(entry Entry) bool { return entry.Name == "libm.so.6" })]
}

func TestARewrittenCacheHoldsTheSame(t *testing.T) {
	for _, format := range []string{"new", "compat"} {
		original := generate(t, format)
		cache, err := Parse(original)
		require.NoError(t, err, format)
		assert.Equal(t, listed(t, generate(t, "new")), listed(t, cache.Bytes()), format)
		assert.Contains(t, strings.Join(listed(t, cache.Bytes()), "\n"), `hwcap: "x86-64-v3"`)
	}
}

func TestTheOrderIsLdconfigs(t *testing.T) {
	cache := machinesCache(t)
	names := func() (names []string) {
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

func TestAPreferredEntryComesFirstAndOnce(t *testing.T) {
	images, drivers := Entry{Name: "libcuda.so.1", Path: "/image/libcuda.so.1"}, Entry{Name: "libcuda.so.1", Path: "/driver/libcuda.so.1"}
	cache := Cache{entries: []Entry{images, drivers}}
	cache.Prefer(drivers)
	assert.Equal(t, []Entry{drivers, images}, cache.entries)
}

func TestDescribeAgreesWithLdconfig(t *testing.T) {
	want := machinesLibm(t)
	data, err := os.ReadFile(want.Path)
	require.NoError(t, err)
	got, hasSoname := Describe(bytes.NewReader(data), filepath.Dir(want.Path))
	require.True(t, hasSoname)
	assert.Equal(t, Entry{Name: want.Name, Path: want.Path, Flags: want.Flags}, got)

	_, hasSoname = Describe(strings.NewReader("#!/bin/sh"), "/lib")
	assert.False(t, hasSoname)
}

// An image supplies the file.
func FuzzParse(f *testing.F) {
	whole := (&Cache{entries: []Entry{{Name: "liba.so.1", Path: "/lib/liba.so.1"}}, hwcaps: []string{"v3"}}).Bytes()
	for at := range whole {
		f.Add(whole[:at])
		f.Add(slices.Concat(whole[:at], []byte{0xff}, whole[at+1:]))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		cache, err := Parse(data)
		if err != nil {
			assert.Zero(t, cache)
			return
		}
		again, err := Parse(cache.Bytes())
		require.NoError(t, err)
		assert.Equal(t, cache, again)
	})
}
