package config

import (
	"path"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func FuzzParseAnnotations(f *testing.F) {
	for name, value := range map[string]string{
		"checkpoint-signal": "usr2\n", "checkpoint-timeout": "90", "checkpoint-target": "name:train[0-9]*.py", "checkpoint-containers": "a, b,",
		"checkpoint-on": "notice,warning", "interrupted-exit-code": "keep", "nested": "off", "gpus": "all",
	} {
		f.Add(name, value)
	}
	f.Fuzz(func(t *testing.T, name, value string) {
		set, err := ParseAnnotations(map[string]string{AnnotationPrefix + name: value}, DefaultAnnotations(), true)
		if err != nil {
			assert.ErrorContains(t, err, "annotation "+AnnotationPrefix+name+": ")
			assert.Zero(t, set)
			return
		}
		assert.Empty(t, set.GPUs, "a pod cannot grant itself any")
		c := set.Checkpoint
		assert.True(t, c.Signal >= 0 && c.Signal <= lastSignal && c.Signal != syscall.SIGKILL && c.Signal != syscall.SIGSTOP, "signal %d", c.Signal)
		assert.True(t, c.Timeout >= 0 && c.Timeout <= 24*time.Hour, "timeout %s", c.Timeout)
		assert.True(t, c.OnStop || c.OnNotice || c.OnWarning)
		assert.LessOrEqual(t, c.InterruptedExitCode, uint32(255))
		assert.NotContains(t, c.Containers, "")
		// At a stop, a bad pattern would match nothing and say nothing.
		_, err = path.Match(c.Target.Pattern, "train1.py")
		require.NoError(t, err)
	})
}
