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

// writeFiles creates files below dir. The keys of files are relative paths, and the values are the content.
func writeFiles(t *testing.T, dir string, files map[string]string) {
	t.Helper()
	for name, content := range files {
		path := filepath.Join(dir, name)
		require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
		require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
	}
}

func TestFromArgsReadsEvictionThresholds(t *testing.T) {
	const defaults = "[imagefs.available<15% imagefs.inodesFree<5% memory.available<100Mi " +
		"nodefs.available<10% nodefs.inodesFree<5%]"
	for name, tc := range map[string]struct{ file, dropIn, flags, want string }{
		"no thresholds are set": {want: defaults},
		"one threshold replaces all defaults": {
			file: "evictionHard: {nodefs.available: 5Gi}",
			want: "[nodefs.available<5Gi]",
		},
		"mergeDefaultEvictionSettings keeps the other defaults": {
			file: "mergeDefaultEvictionSettings: true\nevictionHard: {nodefs.available: 20%}",
			want: strings.Replace(defaults, "10%", "20%", 1),
		},
		"disabled thresholds are omitted": {
			file: "evictionHard: {nodefs.available: 0%, imagefs.available: 100%}",
			want: "[]",
		},
		"soft thresholds are included": {
			file: "evictionHard: {}\nevictionSoft: {imagefs.available: 25%}",
			want: "[imagefs.available<25%]",
		},
		"a drop-in is merged with the main file": {
			file:   "evictionHard: {nodefs.available: 5%}",
			dropIn: "evictionHard: {imagefs.available: 1G}",
			want:   "[imagefs.available<1GB nodefs.available<5%]",
		},
		"a flag with underscores": {
			flags: "--eviction_hard=nodefs.available<20%",
			want:  "[nodefs.available<20%]",
		},
		"a flag replaces the map": {
			file:  "evictionHard: {nodefs.available: 5%}",
			flags: "--eviction-hard=imagefs.available<7%,memory.available<1Gi",
			want:  "[imagefs.available<7% memory.available<1Gi]",
		},
	} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			writeFiles(t, dir, map[string]string{
				"k.yaml":       tc.file,
				"d/1.conf":     tc.dropIn,
				"d/1.conf.bak": "evictionHard: {nodefs.available: 99%}",
			})
			k, err := fromArgs(strings.Fields("--v 2 --config k.yaml --fail-swap-on --config-dir=d "+tc.flags), dir)
			require.NoError(t, err)
			assert.Equal(t, tc.want, fmt.Sprint(k.NodeConfig.Thresholds))
		})
	}
}

func TestFromArgsReadsFlags(t *testing.T) {
	const args = "--root-dir /data --kubeconfig=kubelet.conf --hostname-override=n1 --runtime-request-timeout=15m"
	k, err := fromArgs(strings.Fields(args), "/etc")
	require.NoError(t, err)
	assert.Equal(t, "/data", k.NodeConfig.KubeletRoot)
	assert.Equal(t, "/etc/kubelet.conf", k.Kubeconfig)
	assert.Equal(t, "n1", k.NodeName)
	assert.Equal(t, 15*time.Minute, k.NodeConfig.RequestTimeout.Duration)
}

func TestFromArgsResolvesTheCertificateRelativeToTheConfigFile(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(dir+"/k.yaml", []byte("tlsCertFile: pki/serving.crt"), 0o600))
	k, err := fromArgs([]string{"--config=" + dir + "/k.yaml"}, "/")
	require.NoError(t, err)
	assert.Equal(t, dir+"/pki/serving.crt", k.server.certFile)
}

func TestFromArgsReturnsTheDefaultsForAnUnreadableFile(t *testing.T) {
	k, err := fromArgs([]string{"--config=missing.yaml"}, t.TempDir())
	require.ErrorContains(t, err, "missing.yaml")
	assert.Contains(t, fmt.Sprint(k.NodeConfig.Thresholds), "imagefs.available<15%")
}

func TestFromArgsReadsTheJSONConfigOfEKS(t *testing.T) {
	dir := t.TempDir()
	const file = `{"kind": "KubeletConfiguration", "serializeImagePulls": false,
		"evictionHard": {"memory.available": "100Mi", "nodefs.available": "10%", "nodefs.inodesFree": "5%"}}`
	require.NoError(t, os.WriteFile(filepath.Join(dir, "config.json"), []byte(file), 0o600))
	k, err := fromArgs([]string{"--config=config.json"}, dir)
	require.NoError(t, err)
	assert.Equal(t, "[memory.available<100Mi nodefs.available<10% nodefs.inodesFree<5%]", fmt.Sprint(k.NodeConfig.Thresholds))
	assert.True(t, k.NodeConfig.ParallelPulls)
}

func TestFromK3s(t *testing.T) {
	const (
		defaultsFile = "agent/etc/kubelet.conf.d/00-k3s-defaults.conf"
		k3sDefaults  = "evictionHard: {imagefs.available: 5%, nodefs.available: 5%}\nserializeImagePulls: false"
	)
	for name, tc := range map[string]struct {
		files map[string]string
		args  string
		want  string
	}{
		"defaults before 1.32": {want: "[imagefs.available<5% nodefs.available<5%]"},
		"defaults in a drop-in": {
			files: map[string]string{defaultsFile: k3sDefaults},
			want:  "[imagefs.available<5% nodefs.available<5%]",
		},
		"a second drop-in": {
			files: map[string]string{
				defaultsFile:                       k3sDefaults,
				"agent/etc/kubelet.conf.d/50.conf": "evictionHard: {nodefs.available: 20Gi}",
			},
			want: "[imagefs.available<5% nodefs.available<20Gi]",
		},
		"kubelet-arg on the command line": {
			args: "--kubelet-arg eviction-hard=nodefs.available<12%,memory.available<1Gi",
			want: "[memory.available<1Gi nodefs.available<12%]",
		},
		"kubelet-arg in k3s's config file": {
			files: map[string]string{
				defaultsFile:  k3sDefaults,
				"config.yaml": "kubelet-arg: eviction-hard=nodefs.available<8%",
			},
			want: "[nodefs.available<8%]",
		},
		"kubelet-arg+ in a drop-in of k3s's config file": {
			files: map[string]string{
				"config.yaml":          "kubelet-arg: [v=2]",
				"config.yaml.d/a.yaml": "kubelet-arg+:\r\n- --eviction-soft=nodefs.available<9%\r\n",
			},
			want: "[imagefs.available<5% nodefs.available<5% nodefs.available<9%]",
		},
	} {
		dir := t.TempDir()
		writeFiles(t, dir, tc.files)
		k, err := fromK3s(strings.Fields("server --data-dir "+dir+" "+tc.args), filepath.Join(dir, "config.yaml"))
		require.NoError(t, err, name)
		assert.Equal(t, tc.want, fmt.Sprint(k.NodeConfig.Thresholds), name)
		assert.Equal(t, filepath.Join(dir, "agent/kubelet.kubeconfig"), k.Kubeconfig)
		assert.True(t, k.NodeConfig.ParallelPulls, name)
	}
}

func TestParseExecStart(t *testing.T) {
	const output = "{ path=/usr/local/bin/k3s ; " +
		"argv[]=/usr/local/bin/k3s server --kubelet-arg=eviction-hard=nodefs.available<15% ; " +
		"ignore_errors=no ; start_time=[n/a] }\n"
	want := []string{"/usr/local/bin/k3s", "server", "--kubelet-arg=eviction-hard=nodefs.available<15%"}
	assert.Equal(t, want, parseExecStart(output))
	assert.Empty(t, parseExecStart("\n"))
}

func TestProcessContainsKubelet(t *testing.T) {
	for _, tc := range []struct {
		comm    string
		cmdline string
		want    bool
	}{
		{"kubelet", "/usr/bin/kubelet\x00--v=2\x00", true},
		{"k3s-server", "/usr/local/bin/k3s server\x00\x00\x00", true},
		{"k3s", "k3s\x00agent\x00", true},
		{"k3s", "k3s\x00kubectl\x00logs\x00agent\x00", false},
		{"kubelet", "", false},
		{"kubectl", "kubectl\x00", false},
	} {
		p := process{name: tc.comm, args: strings.Split(tc.cmdline, "\x00")}
		assert.Equal(t, tc.want, p.containsKubelet(), "%q", tc.cmdline)
	}
}

func TestFromKubeliteReadsTheArgsFile(t *testing.T) {
	path := t.TempDir() + "/kubelet"
	require.NoError(t, os.WriteFile(path, []byte(`--kubeconfig=${SNAP_DATA}/credentials/kubelet.config
# --image-service-endpoint=/old.sock
--container-runtime-endpoint ${SNAP_DATA}/containerd.sock
--eviction-hard="memory.available<100Mi,imagefs.available<1Gi"
`), 0o600))
	getenv := func(string) string { return "/snap" }
	k, err := fromKubelite([]string{"--proxy-args-file=/other", "--kubelet-args-file=" + path}, getenv)
	require.NoError(t, err)
	assert.Equal(t, "/snap/credentials/kubelet.config", k.Kubeconfig)
	assert.Equal(t, Startup{ArgsFile: path, RuntimeEndpoint: "/snap/containerd.sock"}, k.Startup)
	_, threshold := k.NodeConfig.HighestThreshold(1<<40, eviction.ImageFSAvailable)
	assert.Equal(t, "imagefs.available<1Gi", threshold.String())
}
