package procfs

import (
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A process can set its own name, and the name appears between other fields in /proc/PID/stat and
// /proc/PID/status. No name may change how those other fields are parsed.
func FuzzProcessNameDoesNotAffectOtherFields(f *testing.F) {
	self := Process(os.Getpid())
	originalName := self.Name()
	started := time.Now().Add(-self.Age())
	rename := func(name string) error { return os.WriteFile("/proc/self/comm", []byte(name), 0) }
	if err := rename(originalName); err != nil {
		f.Skip(err)
	}
	f.Cleanup(func() { assert.NoError(f, rename(originalName)) })
	for _, name := range []string{"k3s-server", "containerd-shim-runc-v2", "a) S 1 (b", "\nPPid:\t1\n"} {
		f.Add(name)
	}
	f.Fuzz(func(t *testing.T, name string) {
		if name == "" || strings.Contains(name, "\x00") {
			return
		}
		require.NoError(t, rename(name))
		assert.Equal(t, strings.TrimSpace(name[:min(len(name), nameLength)]), self.Name())
		assert.EqualValues(t, os.Getppid(), self.Parent())
		assert.WithinDuration(t, started, time.Now().Add(-self.Age()), 10*time.Second)
	})
}
