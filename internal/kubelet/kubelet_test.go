package kubelet

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/internal/eviction"
)

func TestThresholds(t *testing.T) {
	const upstream = "[imagefs.available<15% imagefs.inodesFree<5% memory.available<100Mi nodefs.available<10% nodefs.inodesFree<5%]"
	for name, c := range map[string]struct{ file, dropIn, flags, want string }{
		"none set":                {want: upstream},
		"one drops the defaults":  {file: "evictionHard: {nodefs.available: 5Gi}", want: "[nodefs.available<5Gi]"},
		"unless they are merged":  {file: "mergeDefaultEvictionSettings: true\nevictionHard: {nodefs.available: 20%}", want: strings.Replace(upstream, "10%", "20%", 1)},
		"switched off":            {file: "evictionHard: {nodefs.available: 0%, imagefs.available: 100%}", want: "[]"},
		"soft ones count":         {file: "evictionHard: {}\nevictionSoft: {imagefs.available: 25%}", want: "[imagefs.available<25%]"},
		"a drop-in merges":        {file: "evictionHard: {nodefs.available: 5%}", dropIn: "evictionHard: {imagefs.available: 1G}", want: "[imagefs.available<1GB nodefs.available<5%]"},
		"a flag with underscores": {flags: "--eviction_hard=nodefs.available<20%", want: "[nodefs.available<20%]"},
		"a flag replaces the map": {file: "evictionHard: {nodefs.available: 5%}", flags: "--eviction-hard=imagefs.available<7%,memory.available<1Gi", want: "[imagefs.available<7% memory.available<1Gi]"},
	} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			require.NoError(t, os.Mkdir(filepath.Join(dir, "d"), 0o755))
			for path, text := range map[string]string{"k.yaml": c.file, "d/1.conf": c.dropIn, "d/1.conf.bak": "evictionHard: {nodefs.available: 99%}"} {
				require.NoError(t, os.WriteFile(filepath.Join(dir, path), []byte(text), 0o600))
			}
			k, err := fromArgs(strings.Fields("--v 2 --config k.yaml --fail-swap-on --config-dir=d "+c.flags), dir)
			require.NoError(t, err)
			assert.Equal(t, c.want, fmt.Sprint(k.NodeConfig.Thresholds))
		})
	}
}

func TestFlags(t *testing.T) {
	k, err := fromArgs(strings.Fields("--root-dir /data --kubeconfig=kubelet.conf --hostname-override=n1 --runtime-request-timeout=15m"), "/etc")
	require.NoError(t, err)
	assert.Equal(t, "/data", k.NodeConfig.KubeletRoot)
	assert.Equal(t, "/etc/kubelet.conf", k.Kubeconfig)
	assert.Equal(t, "n1", k.NodeName)
	assert.Equal(t, 15*time.Minute, k.NodeConfig.RequestTimeout.Duration)
}

func TestACertificateIsRelativeToItsFile(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(dir+"/k.yaml", []byte("tlsCertFile: pki/serving.crt"), 0o600))
	k, err := fromArgs([]string{"--config=" + dir + "/k.yaml"}, "/")
	require.NoError(t, err)
	assert.Equal(t, dir+"/pki/serving.crt", k.server.certFile)
}

func TestAnUnreadableFileLeavesTheDefaults(t *testing.T) {
	k, err := fromArgs([]string{"--config=missing.yaml"}, t.TempDir())
	require.ErrorContains(t, err, "missing.yaml")
	assert.Contains(t, fmt.Sprint(k.NodeConfig.Thresholds), "imagefs.available<15%")
}

func TestEKS(t *testing.T) {
	dir := t.TempDir()
	const file = `{"kind": "KubeletConfiguration", "serializeImagePulls": false,
		"evictionHard": {"memory.available": "100Mi", "nodefs.available": "10%", "nodefs.inodesFree": "5%"}}`
	require.NoError(t, os.WriteFile(filepath.Join(dir, "config.json"), []byte(file), 0o600))
	k, err := fromArgs([]string{"--config=config.json"}, dir)
	require.NoError(t, err)
	assert.Equal(t, "[memory.available<100Mi nodefs.available<10% nodefs.inodesFree<5%]", fmt.Sprint(k.NodeConfig.Thresholds))
	assert.True(t, k.NodeConfig.ParallelPulls)
}

func TestK3s(t *testing.T) {
	const (
		defaults = "agent/etc/kubelet.conf.d/00-k3s-defaults.conf"
		fives    = "evictionHard: {imagefs.available: 5%, nodefs.available: 5%}\nserializeImagePulls: false"
	)
	for name, c := range map[string]struct {
		files map[string]string
		args  string
		want  string
	}{
		"before 1.32":   {want: "[imagefs.available<5% nodefs.available<5%]"},
		"its drop-in":   {files: map[string]string{defaults: fives}, want: "[imagefs.available<5% nodefs.available<5%]"},
		"and another":   {files: map[string]string{defaults: fives, "agent/etc/kubelet.conf.d/50.conf": "evictionHard: {nodefs.available: 20Gi}"}, want: "[imagefs.available<5% nodefs.available<20Gi]"},
		"a flag":        {args: "--kubelet-arg eviction-hard=nodefs.available<12%,memory.available<1Gi", want: "[memory.available<1Gi nodefs.available<12%]"},
		"its own file":  {files: map[string]string{defaults: fives, "config.yaml": "kubelet-arg: eviction-hard=nodefs.available<8%"}, want: "[nodefs.available<8%]"},
		"added to that": {files: map[string]string{"config.yaml": "kubelet-arg: [v=2]", "config.yaml.d/a.yaml": "kubelet-arg+:\r\n- --eviction-soft=nodefs.available<9%\r\n"}, want: "[imagefs.available<5% nodefs.available<5% nodefs.available<9%]"},
	} {
		dir := t.TempDir()
		for path, text := range c.files {
			require.NoError(t, os.MkdirAll(filepath.Dir(filepath.Join(dir, path)), 0o755))
			require.NoError(t, os.WriteFile(filepath.Join(dir, path), []byte(text), 0o600))
		}
		k, err := fromK3s(strings.Fields("server --data-dir "+dir+" "+c.args), filepath.Join(dir, "config.yaml"))
		require.NoError(t, err, name)
		assert.Equal(t, c.want, fmt.Sprint(k.NodeConfig.Thresholds), name)
		assert.Equal(t, filepath.Join(dir, "agent/kubelet.kubeconfig"), k.Kubeconfig)
		assert.True(t, k.NodeConfig.ParallelPulls, name)
	}
}

func TestTheCommandLineOfAUnit(t *testing.T) {
	const shown = "{ path=/usr/local/bin/k3s ; argv[]=/usr/local/bin/k3s server --kubelet-arg=eviction-hard=nodefs.available<15% ; ignore_errors=no ; start_time=[n/a] }\n"
	assert.Equal(t, []string{"/usr/local/bin/k3s", "server", "--kubelet-arg=eviction-hard=nodefs.available<15%"}, parseExecStart(shown))
	assert.Empty(t, parseExecStart("\n"))
}

func TestWhichProcessesHoldAKubelet(t *testing.T) {
	for _, c := range []struct {
		comm, cmdline string
		want          bool
	}{
		{"kubelet", "/usr/bin/kubelet\x00--v=2\x00", true},
		{"k3s-server", "/usr/local/bin/k3s server\x00\x00\x00", true},
		{"k3s", "k3s\x00agent\x00", true},
		{"k3s", "k3s\x00kubectl\x00logs\x00agent\x00", false},
		{"kubelet", "", false},
		{"kubectl", "kubectl\x00", false},
	} {
		found := process{name: c.comm, args: strings.Split(c.cmdline, "\x00")}.containsKubelet()
		assert.Equal(t, c.want, found, "%q", c.cmdline)
	}
}

func TestMicroK8sKeepsItsFlagsInAFile(t *testing.T) {
	path := t.TempDir() + "/kubelet"
	require.NoError(t, os.WriteFile(path, []byte(`--kubeconfig=${SNAP_DATA}/credentials/kubelet.config
# --image-service-endpoint=/old.sock
--container-runtime-endpoint ${SNAP_DATA}/containerd.sock
--eviction-hard="memory.available<100Mi,imagefs.available<1Gi"
`), 0o600))
	k, err := fromKubelite([]string{"--proxy-args-file=/other", "--kubelet-args-file=" + path}, func(string) string { return "/snap" })
	require.NoError(t, err)
	assert.Equal(t, "/snap/credentials/kubelet.config", k.Kubeconfig)
	assert.Equal(t, Startup{ArgsFile: path, RuntimeEndpoint: "/snap/containerd.sock"}, k.Startup)
	_, threshold := k.NodeConfig.HighestThreshold(1<<40, eviction.ImageFSAvailable)
	assert.Equal(t, "imagefs.available<1Gi", threshold.String())
}
