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
	const second = time.Second
	disk, memory := evidence{disk: true, readings: []string{"low"}}, evidence{memory: true, readings: []string{"low"}}
	for want, stopCtx := range map[string]stopContext{
		"evicted: the node ran low on disk; low; the pod had written 5 GB": {
			holdInputs: holdInputs{grace: 2 * second, pressure: disk, deletion: DeletionNotRequested}, usage: PodUsage{Bytes: 5e9},
		},
		"probably evicted: the node ran low on memory; low; the pod was using 1 GB of memory": {
			holdInputs: holdInputs{grace: 2 * second, pressure: memory}, usage: PodUsage{Bytes: 1e9},
		},
		"stopped by kubelet with 2 s of grace, as on an eviction; a limit; the pod had written at least 2 MB": {
			holdInputs: holdInputs{grace: 2 * second, deletion: DeletionNotRequested}, stopInfo: PodStopInfo{StorageLimits: []string{"a limit"}}, usage: PodUsage{2e6, true},
		},
		"stopped: the pod was evicted through the API, as by a drain; forged line": {
			holdInputs: holdInputs{deletion: DeletionRequested}, stopInfo: PodStopInfo{Cause: journal.CauseDisruption, Detail: journal.DetailDrain, Statement: "forged\nline"},
		},
	} {
		stopCtx.podGrace = 30 * second
		entry, worthIt := stopCtx.explain()
		assert.True(t, worthIt, want)
		assert.Equal(t, want, entry.Message)
	}
	for name, stopCtx := range map[string]stopContext{
		"deleted under pressure":       {holdInputs: holdInputs{grace: 2 * second, pressure: disk, deletion: DeletionRequested}, podGrace: 30 * second},
		"a failed probe":               {holdInputs: holdInputs{grace: 30 * second, deletion: DeletionNotRequested}, podGrace: 30 * second},
		"a pod that asks for only 2 s": {holdInputs: holdInputs{grace: 2 * second, deletion: DeletionNotRequested}, podGrace: 2 * second},
		"no evidence and no agent":     {holdInputs: holdInputs{grace: 2 * second}, podGrace: 30 * second},
	} {
		_, worthIt := stopCtx.explain()
		assert.False(t, worthIt, name)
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
