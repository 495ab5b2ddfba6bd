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
		"checkpoint-signal":     "usr2\n",
		"checkpoint-timeout":    "90",
		"checkpoint-target":     "name:train[0-9]*.py",
		"checkpoint-containers": "a, b,",
		"checkpoint-on":         "notice,warning",
		"interrupted-exit-code": "keep",
		"nested":                "off",
		"gpus":                  "all",
	} {
		f.Add(name, value)
	}
	f.Fuzz(func(t *testing.T, name, value string) {
		parsed, invalid := ParseAnnotations(map[string]string{AnnotationPrefix + name: value}, DefaultAnnotations(), true)
		if len(invalid) > 0 {
			assert.ErrorContains(t, invalid[0].Err, "annotation "+AnnotationPrefix+name+": ")
			assert.Equal(t, DefaultAnnotations(), parsed)
			return
		}
		assert.Empty(t, parsed.GPUs, "a pod cannot grant itself GPUs")

		policy := parsed.Checkpoint
		assert.True(t, policy.Signal >= 0 && policy.Signal <= lastSignal, "signal %d", policy.Signal)
		assert.NotContains(t, []syscall.Signal{syscall.SIGKILL, syscall.SIGSTOP}, policy.Signal)
		assert.True(t, policy.Timeout >= 0 && policy.Timeout <= 24*time.Hour, "timeout %s", policy.Timeout)
		assert.True(t, policy.OnStop || policy.OnNotice || policy.OnWarning)
		assert.LessOrEqual(t, policy.InterruptedExitCode, uint32(255))
		assert.NotContains(t, policy.Containers, "")
		// When the container stops, an invalid pattern would match no process and report no error.
		_, err := path.Match(policy.Target.Pattern, "train1.py")
		require.NoError(t, err)
	})
}
