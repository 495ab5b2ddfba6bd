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

// The kernel takes seconds to apply v1 rules to a pod that has many cgroups.
func TestEnforceWritesV1RulesOnlyWhenTheyMayBeMissing(t *testing.T) {
	podCgroup := t.TempDir() + "/podu"
	fence := &Fence{config: config.Default().Fence, owner: workload.Container{Pod: workload.Pod{UID: "u"}}}
	wroteRules := func(container string) bool {
		require.NoError(t, os.MkdirAll(podCgroup+"/"+container, 0o755))
		for _, name := range []string{"/devices.deny", "/devices.list"} {
			require.NoError(t, os.WriteFile(podCgroup+name, nil, 0o600))
		}
		require.NoError(t, fence.enforce(&cgroup.Group{Path: podCgroup + "/" + container}))
		rules, err := os.ReadFile(podCgroup + "/devices.deny")
		require.NoError(t, err)
		return len(rules) > 0
	}
	assert.True(t, wroteRules("sandbox"))
	assert.False(t, wroteRules("first"))
	require.NoError(t, os.Remove(podCgroup+"/sandbox"))
	assert.True(t, wroteRules("second"))
}
