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
	for want, scene := range map[string]stopScene{
		"evicted: the node ran low on disk; low; the pod had written 5 GB": {
			holdFacts: holdFacts{grace: 2 * second, pressure: disk, deletion: DeletionNotRequested}, use: PodUsage{Bytes: 5e9},
		},
		"probably evicted: the node ran low on memory; low; the pod was using 1 GB of memory": {
			holdFacts: holdFacts{grace: 2 * second, pressure: memory}, use: PodUsage{Bytes: 1e9},
		},
		"stopped by kubelet with 2 s of grace, as on an eviction; a limit; the pod had written at least 2 MB": {
			holdFacts: holdFacts{grace: 2 * second, deletion: DeletionNotRequested}, account: PodStopInfo{StorageLimits: []string{"a limit"}}, use: PodUsage{2e6, true},
		},
		"stopped: the pod was evicted through the API, as by a drain; forged line": {
			holdFacts: holdFacts{deletion: DeletionRequested}, account: PodStopInfo{Cause: journal.CauseDisruption, Detail: journal.DetailDrain, Statement: "forged\nline"},
		},
	} {
		scene.podGrace = 30 * second
		entry, worthIt := scene.explain()
		assert.True(t, worthIt, want)
		assert.Equal(t, want, entry.Message)
	}
	for name, scene := range map[string]stopScene{
		"deleted under pressure":       {holdFacts: holdFacts{grace: 2 * second, pressure: disk, deletion: DeletionRequested}, podGrace: 30 * second},
		"a failed probe":               {holdFacts: holdFacts{grace: 30 * second, deletion: DeletionNotRequested}, podGrace: 30 * second},
		"a pod that asks for only 2 s": {holdFacts: holdFacts{grace: 2 * second, deletion: DeletionNotRequested}, podGrace: 2 * second},
		"no evidence and no agent":     {holdFacts: holdFacts{grace: 2 * second}, podGrace: 30 * second},
	} {
		_, worthIt := scene.explain()
		assert.False(t, worthIt, name)
	}
}

func TestTheTerminationMessageIsTheJobsFirst(t *testing.T) {
	for name, c := range map[string]struct{ policy, own, want string }{
		"none of its own":     {"File", "", "cause"},
		"its own":             {"File", `{"result": 1}`, `{"result": 1}`},
		"a fall back on logs": {"FallbackToLogsOnError", "", ""},
		"an unknown policy":   {"", "", ""},
	} {
		path := filepath.Join(t.TempDir(), "message")
		require.NoError(t, os.WriteFile(path, []byte(c.own), 0o600))
		require.NoError(t, endingOf(&specs.Spec{
			Annotations: map[string]string{messagePolicyKey: c.policy, messagePathKey: "/dev/termination-log"},
			Mounts:      []specs.Mount{{Destination: "/dev/termination-log", Source: path}},
		}).leave("cause"))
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
