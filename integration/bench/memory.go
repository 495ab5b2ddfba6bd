package bench

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// Memory returns a field of /proc/PID/status, in megabytes.
func Memory(tb testing.TB, pid int, field string) float64 {
	tb.Helper()
	return readMegabytes(tb, fmt.Sprintf("/proc/%d/status", pid), field)
}

// MappedMemory returns a field of /proc/PID/smaps_rollup, in megabytes.
func MappedMemory(tb testing.TB, pid int, field string) float64 {
	tb.Helper()
	return readMegabytes(tb, fmt.Sprintf("/proc/%d/smaps_rollup", pid), field)
}

// readMegabytes reads a line such as "VmRSS: 1024 kB" from a file in /proc, and converts its value.
func readMegabytes(tb testing.TB, path, field string) float64 {
	tb.Helper()
	content, err := os.ReadFile(path)
	require.NoError(tb, err)
	_, rest, _ := strings.Cut(string(content), field+":")
	var kibibytes float64
	_, err = fmt.Sscan(rest, &kibibytes)
	require.NoError(tb, err)
	return kibibytes * 1024 / 1e6
}
