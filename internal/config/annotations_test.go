package config

import (
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestParseAnnotations(t *testing.T) {
	parsed, invalid := ParseAnnotations(map[string]string{
		"example.com/other":                        "anything",
		AnnotationPrefix + "checkpoint-signal":     "usr2\n",
		AnnotationPrefix + "checkpoint-timeout":    "90",
		AnnotationPrefix + "checkpoint-target":     "name:train*.py",
		AnnotationPrefix + "checkpoint-containers": "a, b,",
		AnnotationPrefix + "checkpoint-on":         "notice,warning",
		AnnotationPrefix + "interrupted-exit-code": "keep",
		AnnotationPrefix + "nested":                "off",
	}, DefaultAnnotations(), true)
	require.Empty(t, invalid)
	assert.Equal(t, CheckpointPolicy{
		Signal:     syscall.SIGUSR2,
		Timeout:    90 * time.Second,
		Target:     Target{Mode: TargetName, Pattern: "train*.py"},
		Containers: []string{"a", "b"},
		OnNotice:   true,
		OnWarning:  true,
	}, parsed.Checkpoint)
	assert.True(t, parsed.NoNested)
	assert.True(t, parsed.Checkpoint.Covers("b"))
	assert.False(t, parsed.Checkpoint.Covers("c"))
}

func TestApplyAcceptsSignalNamesAndNumbers(t *testing.T) {
	for _, value := range []string{"SIGUSR1", "sigusr1", "USR1", "usr1", "10"} {
		parsed := DefaultAnnotations()
		require.NoError(t, parsed.Apply("checkpoint-signal", value))
		assert.Equal(t, syscall.SIGUSR1, parsed.Checkpoint.Signal, value)
	}
}

func TestParseAnnotationsLetsAPodOptOutOfTheDefaultSignal(t *testing.T) {
	defaults := DefaultAnnotations()
	defaults.Checkpoint.Signal = syscall.SIGUSR1
	parsed, invalid := ParseAnnotations(map[string]string{AnnotationPrefix + "checkpoint-signal": "none"}, defaults, true)
	require.Empty(t, invalid)
	assert.False(t, parsed.Checkpoint.Covers("main"))
}

func TestParseAnnotationsErrorNamesTheInvalidAnnotation(t *testing.T) {
	for name, values := range map[string][]string{
		"checkpoint-signal":     {"", "0", "-1", "65", "SIGKILL", "stop", "SIGSAVE", strings.Repeat("x", 5000)},
		"checkpoint-timeout":    {"", "0", "-3s", "25h", "long"},
		"checkpoint-target":     {"", "all", "name", "name:", "name:[", "name:/bin/train"},
		"checkpoint-containers": {"", ",", "a b", "a;b"},
		"checkpoint-on":         {"", "stop,evict"},
		"interrupted-exit-code": {"", "256", "-1"},
		"nested":                {"true"},
		"gpus":                  {"all"},
		"unheard-of":            {"x"},
	} {
		for _, value := range values {
			parsed, invalid := ParseAnnotations(map[string]string{AnnotationPrefix + name: value}, DefaultAnnotations(), true)
			require.Len(t, invalid, 1)
			assert.Equal(t, DefaultAnnotations(), parsed)
			assert.Equal(t, name == "nested" || name == "gpus", invalid[0].ForFence)
			err := invalid[0].Err
			require.ErrorContains(t, err, "annotation "+AnnotationPrefix+name+": ", "%.20q", value)
			assert.Less(t, len(err.Error()), 300)
		}
	}
}

func TestParseAnnotationsAcceptsGPUsForAStandaloneContainer(t *testing.T) {
	annotations := map[string]string{AnnotationPrefix + "gpus": "GPU-a,GPU-b"}
	parsed, invalid := ParseAnnotations(annotations, DefaultAnnotations(), false)
	require.Empty(t, invalid)
	assert.Equal(t, []string{"GPU-a", "GPU-b"}, parsed.GPUs)
}
