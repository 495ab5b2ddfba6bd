package stop

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/gpuguard/gpuguard/integration/incident"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/journal"
)

// As on EKS, the token comes from a plugin that takes 2 s. Here the token expires after a few seconds.
func TestStorageLimitEvictionIsHeldWithASlowCredentialPlugin(t *testing.T) {
	n := suite.Node(t)
	const (
		version = "client.authentication.k8s.io/v1"
		plugin  = `sleep 2; printf '{"apiVersion": "%s", "kind": "ExecCredential", ` +
			`"status": {"token": "%s", "expirationTimestamp": "%s"}}' ` +
			`"$0" "$1" "$(date -u -d '+6 seconds' +%FT%TZ)"`
	)
	kubeconfig, err := clientcmd.LoadFromFile(node.KubeletKubeconfig)
	require.NoError(t, err)
	for _, user := range kubeconfig.AuthInfos {
		user.Exec = &clientcmdapi.ExecConfig{
			APIVersion:      version,
			Command:         "sh",
			Args:            []string{"-c", plugin, version, user.Token},
			InteractiveMode: clientcmdapi.NeverExecInteractiveMode,
		}
		user.Token = ""
	}
	t.Cleanup(func() { assert.NoError(t, n.Agent.Restart(context.WithoutCancel(t.Context()))) })
	path := t.TempDir() + "/kubeconfig"
	require.NoError(t, clientcmd.WriteToFile(*kubeconfig, path))
	node.Configure(t, "[kubelet]\nkubeconfig = '"+path+"'")
	require.NoError(t, n.Agent.Restart(t.Context()))

	trainer := incident.Trainer("slow-token")
	pod := podWithEmptyDirLimit(trainer, 3*longerThanGrace/2)
	incident.RunTrainers(t, n, pod, trainer)
	exceedEmptyDirLimit(t, pod)
	incident.Why(t, pod, journal.KindHold, journal.KindExit)
	assert.True(t, trainer.Saved())
}
