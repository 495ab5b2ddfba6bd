package nvidia

import (
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/internal/cgroup"
	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/workload"
)

// The kernel takes seconds over v1 rules where a pod has many cgroups.
func TestV1RulesAreWrittenOnlyWhenTheyMayBeMissing(t *testing.T) {
	pod := t.TempDir() + "/podu"
	g := &Fence{config: config.Default().Fence, owner: workload.Container{Pod: workload.Pod{UID: "u"}}}
	wroteRules := func(container string) bool {
		require.NoError(t, os.MkdirAll(pod+"/"+container, 0o755))
		for _, name := range []string{"/devices.deny", "/devices.list"} {
			require.NoError(t, os.WriteFile(pod+name, nil, 0o600))
		}
		require.NoError(t, g.enforce(&cgroup.Group{Path: pod + "/" + container}))
		rules, err := os.ReadFile(pod + "/devices.deny")
		require.NoError(t, err)
		return len(rules) > 0
	}
	assert.True(t, wroteRules("sandbox"))
	assert.False(t, wroteRules("first"))
	require.NoError(t, os.Remove(pod+"/sandbox"))
	assert.True(t, wroteRules("second"))
}
