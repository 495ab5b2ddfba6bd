package procfs

import (
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// Any process chooses its own name, which stands among the fields of its stat and its status.
func FuzzANameShiftsNoField(f *testing.F) {
	self := Process(os.Getpid())
	own, started := self.Name(), time.Now().Add(-self.Age())
	rename := func(name string) error { return os.WriteFile("/proc/self/comm", []byte(name), 0) }
	if err := rename(own); err != nil {
		f.Skip(err)
	}
	f.Cleanup(func() { assert.NoError(f, rename(own)) })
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
