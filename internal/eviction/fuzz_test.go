package eviction

import (
	"fmt"
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"
)

func FuzzParseMeminfo(f *testing.F) {
	parsedKeys := regexp.MustCompile(`(?m)^(MemTotal|MemFree|Inactive\(file\))(:|$)`)
	f.Add(uint32(8000000), uint32(20000), uint32(30000), "MemAvailable:  900000 kB\nInactive(anon):  12 kB\nHugePages_Free:  0")
	f.Add(uint32(1<<32-1), uint32(0), uint32(1<<31), "Inactive:  7 kB")
	f.Fuzz(func(t *testing.T, total, free, inactive uint32, otherLines string) {
		if parsedKeys.MatchString(otherLines) {
			return
		}
		meminfo := fmt.Sprintf("MemTotal: %8d kB\nMemFree: %8d kB\n%s\nInactive(file): %8d kB\n",
			total, free, otherLines, inactive)
		gotTotal, available := parseMeminfo(meminfo)
		assert.Equal(t, int64(total)*1024, gotTotal)
		assert.Equal(t, (int64(free)+int64(inactive))*1024, available)
	})
}
