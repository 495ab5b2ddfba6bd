package shim

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/gpuguard/gpuguard/integration/incident"
	"github.com/gpuguard/gpuguard/integration/node"
)

func TestInvalidAnnotationFailsSandbox(t *testing.T) {
	n := suite.Node(t)
	tests := map[string]struct {
		key       string
		value     string
		wantError string
	}{
		"value":   {key: "checkpoint-signal", value: "SIGSAVE", wantError: `"SIGSAVE" is not a signal such as SIGUSR1`},
		"unknown": {key: "checkpoint-singal", value: "SIGUSR1", wantError: "no such annotation"},
		"gpus":    {key: "gpus", value: "all", wantError: "a pod gets GPUs from Kubernetes only"},
	}
	for name, tc := range tests {
		t.Run(name, func(t *testing.T) {
			pod := node.Pod("bad-"+name, node.Guarded, node.Container("main"))
			pod.Annotations["gpuguard.io/"+tc.key] = tc.value
			description := n.RequirePodRefused(t, pod, "gpuguard:")
			assert.Contains(t, description, "gpuguard: annotation gpuguard.io/"+tc.key+": "+tc.wantError)

			require.NoError(t, n.Refresh(t.Context(), pod))
			assert.Equal(t, corev1.PodPending, pod.Status.Phase)
			n.RequireNoLeftovers(t)
		})
	}
}

func TestInvalidConfigFileDoesNotBlockPods(t *testing.T) {
	n := suite.Node(t)
	node.Configure(t, "[fence]\nmode = 'enforce'\nexempt_namespace = ['default']\n")
	pod := node.Pod("despite-typo", node.Guarded, node.Privileged(node.Container("main")))
	n.RunPods(t, pod)

	access, err := incident.Probe(t.Context(), node.In(pod, "main"))
	require.NoError(t, err)
	assert.Empty(t, access.OpenedAfterMknod, "the fence must still be enforced")
	assert.Contains(t, n.Containerd.Log(), `/etc/gpuguard/config.toml: line 3: unknown key \"fence.exempt_namespace\"`)

	_, err = node.Run(t.Context(), "gpuguard", "config", "check")
	require.ErrorContains(t, err, `/etc/gpuguard/config.toml: line 3: unknown key "fence.exempt_namespace"`)
}
