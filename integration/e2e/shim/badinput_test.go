package shim

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/gpuguard/gpuguard/integration/incident"
	"github.com/gpuguard/gpuguard/integration/node"
)

func TestABadAnnotationFailsTheSandbox(t *testing.T) {
	n := suite.Node(t)
	for name, c := range map[string]struct{ key, value, message string }{
		"value":   {"checkpoint-signal", "SIGSAVE", `"SIGSAVE" is not a signal such as SIGUSR1`},
		"unknown": {"checkpoint-singal", "SIGUSR1", "no such annotation"},
		"gpus":    {"gpus", "all", "a pod gets GPUs from Kubernetes only"},
	} {
		t.Run(name, func(t *testing.T) {
			pod := node.Pod("bad-"+name, node.Guarded, node.Container("main"))
			pod.Annotations["gpuguard.io/"+c.key] = c.value
			assert.Contains(t, n.RefusePod(t, pod, "gpuguard:"), "gpuguard: annotation gpuguard.io/"+c.key+": "+c.message)
			require.NoError(t, n.Refresh(t.Context(), pod))
			assert.Equal(t, corev1.PodPending, pod.Status.Phase)
			n.RequireNoLeftovers(t)
		})
	}
}

func TestABadSettingsFileStopsNoPod(t *testing.T) {
	n := suite.Node(t)
	node.Configure(t, "[fence]\nmode = 'enforce'\nexempt_namespace = ['default']\n")
	pod := node.Pod("despite-typo", node.Guarded, node.Privileged(node.Container("main")))
	n.RunPods(t, pod)

	access, err := incident.Probe(t.Context(), node.In(pod, "main"))
	require.NoError(t, err)
	assert.Empty(t, access.OpenedAfterMknod, "the fence stands")
	assert.Contains(t, n.Containerd.Log(), `/etc/gpuguard/config.toml: line 3: unknown key \"fence.exempt_namespace\"`)
	_, err = node.Run(t.Context(), "gpuguard", "config", "check")
	require.ErrorContains(t, err, `/etc/gpuguard/config.toml: line 3: unknown key "fence.exempt_namespace"`)
}
