package checkpoint

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/internal/journal"
)

func TestExplain(t *testing.T) {
	for want, facts := range map[string]stopFacts{
		"evicted: the node ran low on disk; low; the pod had written 5 GB": stopWith(
			byKubelet, diskLow, measured(5e9, "")),
		"probably evicted: the node ran low on memory; low; the pod was using 1 GB of memory": stopWith(memoryLow),
		"probably evicted: the node ran low on disk shortly before":                           stopWith(byKubelet, diskWasLow),
		"evicted: the pod went over its ephemeral-storage limit; over; the pod had written 2 MB": stopWith(
			byKubelet, withLimit, measured(2e6, "over")),
		"stopped by kubelet with 2 s of grace, as on an eviction; a limit; the pod had written at least 2 MB": stopWith(
			byKubelet, withLimit, func(f *stopFacts) { f.diskUsage.Bytes = 2e6 }),
		"stopped: the pod was evicted through the API, as by a drain; forged line": stopWith(func(f *stopFacts) {
			f.info = PodStopInfo{Deletion: DeletionRequested, Cause: journal.CauseDisruption, Detail: journal.DetailDrain}
			f.info.Statement = "forged\nline"
		}),
	} {
		entry, explained := facts.explain()
		assert.True(t, explained, want)
		assert.Equal(t, want, entry.Message)
	}
	for name, facts := range map[string]stopFacts{
		"deleted under pressure":   stopWith(deleted, diskLow),
		"a failed probe":           stopWith(byKubelet, probed, fullGrace),
		"a short grace alone":      stopWith(byKubelet),
		"no evidence and no agent": stopWith(),
	} {
		_, explained := facts.explain()
		assert.False(t, explained, name)
	}
}

func TestTheWorkloadsOwnTerminationMessageIsKept(t *testing.T) {
	for name, c := range map[string]struct{ policy, own, want string }{
		"none of its own":     {"File", "", "cause"},
		"its own":             {"File", `{"result": 1}`, `{"result": 1}`},
		"a fall back on logs": {"FallbackToLogsOnError", "", ""},
		"an unknown policy":   {"", "", ""},
	} {
		path := filepath.Join(t.TempDir(), "message")
		require.NoError(t, os.WriteFile(path, []byte(c.own), 0o600))
		require.NoError(t, terminationMessagePathOf(&specs.Spec{
			Annotations: map[string]string{messagePolicyKey: c.policy, messagePathKey: "/dev/termination-log"},
			Mounts:      []specs.Mount{{Destination: "/dev/termination-log", Source: path}},
		}).write("cause"))
		got, err := os.ReadFile(path)
		require.NoError(t, err)
		assert.Equal(t, c.want, string(got), name)
	}
}

func TestALaunchersOwnTimeoutStands(t *testing.T) {
	for own, want := range map[string]string{"A=b": torchrunTimeout + "=91", torchrunTimeout + "=5": torchrunTimeout + "=5"} {
		spec := &specs.Spec{Process: &specs.Process{Env: []string{own}}}
		giveLaunchersTime(spec, 90500*time.Millisecond)
		assert.Equal(t, want, spec.Process.Env[len(spec.Process.Env)-1])
	}
}
