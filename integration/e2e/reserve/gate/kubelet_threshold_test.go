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

// Kubelet's own word shows that its files are read as it reads them.
func TestTheFloorIsKubeletsOwn(t *testing.T) {
	g := newGate(t)
	t.Cleanup(func() { require.NoError(t, g.StartKubelet(context.WithoutCancel(t.Context()), node.Guarded)) })
	dropIns := t.TempDir()
	const header = "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n"
	for _, c := range []struct{ file, dropIn, flag, bytes, inodes string }{
		// With no main file, as under k3s, upstream's defaults do not apply.
		{flag: "--config=", dropIn: "evictionHard: {nodefs.available: 5%}", bytes: "nodefs.available<5%", inodes: "none"},
		{dropIn: "evictionHard: {nodefs.available: 200Mi}", bytes: "nodefs.available<200Mi", inodes: "inodesFree<5%"},
		{file: "evictionHard: {nodefs.available: 7%}", dropIn: "evictionHard: {imagefs.inodesFree: '900'}", bytes: "nodefs.available<7%", inodes: "imagefs.inodesFree<900"},
		{file: "evictionSoft: {imagefs.available: 22%}\nevictionSoftGracePeriod: {imagefs.available: 1m}", flag: "--eviction-hard=nodefs.available<3%", bytes: "imagefs.available<22%", inodes: "none"},
	} {
		require.NoError(t, node.WriteFile(dropIns+"/10.conf", header+c.dropIn))
		require.NoError(t, os.RemoveAll(dropIns+"/00.conf"))
		if c.flag == "--config=" {
			require.NoError(t, os.Symlink(node.KubeletConfigFile, dropIns+"/00.conf"))
		}
		for source, debugging := range map[string]string{"kubelet's /configz": "true", "kubelet's flags and files": "false"} {
			flags := []string{"--config-dir=" + dropIns, "--enable-debugging-handlers=" + debugging}
			if c.flag != "" {
				flags = append(flags, c.flag)
			}
			require.NoError(t, g.StartKubeletWith(t.Context(), node.Guarded, flags, c.file))
			g.AwaitStatus(t, "the thresholds from "+source, func(s api.Status) bool { return s.Thresholds == source })
			// An edit is not in force before a restart.
			require.NoError(t, os.WriteFile(node.KubeletConfigFile, []byte(header+"evictionHard: {imagefs.available: 60%}"), 0o600))
			filesystem := g.Status(t).Filesystems[0]
			assert.Equal(t, c.bytes, filesystem.Bytes.ThresholdSource, source)
			assert.Contains(t, filesystem.Inodes.ThresholdSource, c.inodes, source)
		}
	}
	node.Configure(t, "[reserve]\nfloor = '10MB'")
	assert.EqualValues(t, 10*mb, g.Status(t).Filesystems[0].Bytes.Threshold)
}

func TestConfigzNeedsARole(t *testing.T) {
	g := newGate(t)
	t.Cleanup(func() { require.NoError(t, g.StartKubelet(context.WithoutCancel(t.Context()), node.Guarded)) })
	secure := []string{"--anonymous-auth=false", "--authentication-token-webhook", "--authorization-mode=Webhook"}
	require.NoError(t, g.StartKubeletWith(t.Context(), node.Guarded, secure))
	assert.Equal(t, "kubelet's flags and files", g.Status(t).Thresholds)

	role := t.TempDir() + "/role.yaml"
	require.NoError(t, node.WriteFile(role, `apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: configz}
rules: [{apiGroups: [""], resources: [nodes/configz], verbs: [get]}]`))
	node.Must(t, node.Run, "kubectl", "create", "--validate=false", "-f", role)
	node.Must(t, node.Run, "kubectl", "create", "clusterrolebinding", "configz", "--clusterrole=configz", "--group=system:nodes")
	require.NoError(t, g.StartKubeletWith(t.Context(), node.Guarded, secure))
	g.AwaitStatus(t, "kubelet's own word", func(s api.Status) bool { return s.Thresholds == "kubelet's /configz" })
}
