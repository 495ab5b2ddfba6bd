package gate

import (
	"context"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/storage/api"
)

// Each case runs twice: once with kubelet's /configz endpoint enabled, and once with it disabled. Equal results show
// that the gate interprets kubelet's flags and files in the same way as kubelet does.
func TestGateUsesKubeletsEvictionThresholds(t *testing.T) {
	g := newGate(t)
	t.Cleanup(func() { require.NoError(t, g.StartKubelet(context.WithoutCancel(t.Context()), node.Guarded)) })
	dropIns := t.TempDir()
	const header = "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n"
	cases := []struct {
		mainFile   string
		dropIn     string
		flag       string
		wantBytes  string
		wantInodes string
	}{
		{
			// Without a main config file, as under k3s, kubelet's default thresholds do not apply.
			flag:       "--config=",
			dropIn:     "evictionHard: {nodefs.available: 5%}",
			wantBytes:  "nodefs.available<5%",
			wantInodes: "none",
		},
		{
			dropIn:     "evictionHard: {nodefs.available: 200Mi}",
			wantBytes:  "nodefs.available<200Mi",
			wantInodes: "inodesFree<5%",
		},
		{
			mainFile:   "evictionHard: {nodefs.available: 7%}",
			dropIn:     "evictionHard: {imagefs.inodesFree: '900'}",
			wantBytes:  "nodefs.available<7%",
			wantInodes: "imagefs.inodesFree<900",
		},
		{
			mainFile:   "evictionSoft: {imagefs.available: 22%}\nevictionSoftGracePeriod: {imagefs.available: 1m}",
			flag:       "--eviction-hard=nodefs.available<3%",
			wantBytes:  "imagefs.available<22%",
			wantInodes: "none",
		},
	}
	// Kubelet serves /configz only if its debugging handlers are enabled.
	debuggingBySource := map[string]string{
		"kubelet's /configz":        "true",
		"kubelet's flags and files": "false",
	}

	for _, c := range cases {
		require.NoError(t, node.WriteFile(dropIns+"/10.conf", header+c.dropIn))
		require.NoError(t, os.RemoveAll(dropIns+"/00.conf"))
		if c.flag == "--config=" {
			require.NoError(t, os.Symlink(node.KubeletConfigFile, dropIns+"/00.conf"))
		}
		for source, debugging := range debuggingBySource {
			flags := []string{"--config-dir=" + dropIns, "--enable-debugging-handlers=" + debugging}
			if c.flag != "" {
				flags = append(flags, c.flag)
			}
			require.NoError(t, g.StartKubeletWith(t.Context(), node.Guarded, flags, c.mainFile))
			g.AwaitStatus(t, "the thresholds from "+source, func(s api.Status) bool { return s.Thresholds == source })

			// An edit of kubelet's config file has no effect until kubelet restarts, so the gate must ignore it.
			edited := header + "evictionHard: {imagefs.available: 60%}"
			require.NoError(t, os.WriteFile(node.KubeletConfigFile, []byte(edited), 0o600))
			filesystem := g.Status(t).Filesystems[0]
			assert.Equal(t, c.wantBytes, filesystem.Bytes.ThresholdSource, source)
			assert.Contains(t, filesystem.Inodes.ThresholdSource, c.wantInodes, source)
		}
	}

	// reserve.floor overrides kubelet's thresholds.
	node.Configure(t, "[reserve]\nfloor = '10MB'")
	assert.EqualValues(t, 10*mb, g.Status(t).Filesystems[0].Bytes.Threshold)
}

func TestGateNeedsAClusterRoleToReadConfigz(t *testing.T) {
	g := newGate(t)
	t.Cleanup(func() { require.NoError(t, g.StartKubelet(context.WithoutCancel(t.Context()), node.Guarded)) })
	authFlags := []string{"--anonymous-auth=false", "--authentication-token-webhook", "--authorization-mode=Webhook"}
	require.NoError(t, g.StartKubeletWith(t.Context(), node.Guarded, authFlags))
	assert.Equal(t, "kubelet's flags and files", g.Status(t).Thresholds)

	roleFile := t.TempDir() + "/role.yaml"
	require.NoError(t, node.WriteFile(roleFile, `apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: configz}
rules: [{apiGroups: [""], resources: [nodes/configz], verbs: [get]}]`))
	node.Must(t, node.Run, "kubectl", "create", "--validate=false", "-f", roleFile)
	node.Must(t, node.Run, "kubectl", "create", "clusterrolebinding", "configz", "--clusterrole=configz", "--group=system:nodes")
	require.NoError(t, g.StartKubeletWith(t.Context(), node.Guarded, authFlags))
	g.AwaitStatus(t, "the gate to read the thresholds from /configz", func(s api.Status) bool {
		return s.Thresholds == "kubelet's /configz"
	})
}
