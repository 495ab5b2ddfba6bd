package install

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/kubelet"
	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/internal/statefile"
)

// onlyReserve are options that need no containerd. The end-to-end tests cover containerd's files.
var onlyReserve = Options{Without: []Feature{Fence, Checkpoint}}

// testNode is a temporary directory with the config files of an offline node.
type testNode struct {
	t   *testing.T
	dir string
}

// newTestNode creates a node with the given files, by relative path.
func newTestNode(t *testing.T, files map[string]string) testNode {
	t.Helper()
	n := testNode{t: t, dir: t.TempDir()}
	for name, text := range files {
		require.NoError(t, statefile.Write(n.path(name), []byte(text)))
	}
	return n
}

func (n testNode) path(name string) string {
	return filepath.Join(n.dir, name)
}

func (n testNode) read(name string) string {
	text, _ := os.ReadFile(n.path(name))
	return string(text)
}

// layout returns the node's layout. If a file named "kubelet" exists, it is kubelet's main config file.
func (n testNode) layout() NodeLayout {
	layout := NodeLayout{
		Distribution: Stock,
		Offline:      true,
		Containerd:   Containerd{Config: n.path("containerd.toml"), Socket: defaultSocket},
		ConfigFile:   n.path("gpuguard.toml"),
		RecordFile:   n.path("record.json"),
		SystemdDirs:  []string{n.path("etc"), n.path("lib")},
	}
	if paths.Exists(n.path("kubelet")) {
		found, err := kubelet.FromFiles(n.path("kubelet"), "")
		layout.Kubelet = found.Startup
		layout.kubeletErr = err
	}
	return layout
}

// applyFiles makes a plan and writes its files. Unlike [Plan.Apply], it does not touch any service.
func (n testNode) applyFiles(opts Options) (*Plan, error) {
	plan, err := NewPlan(n.t.Context(), n.layout(), opts)
	if err != nil {
		return nil, err
	}
	a := &applier{plan: plan}
	require.NoError(n.t, a.saveRecord(n.t.Context()))
	return plan, a.writeFiles(PartGpuguard, PartKubelet, PartLogind)
}

func TestPlanEditsAndRestoresKubeletConfig(t *testing.T) {
	const sociSocket = "/run/soci.sock"
	tests := map[string]struct {
		text         string
		wantUpstream string
	}{
		"YAML":             {text: "# mine\nkind: KubeletConfiguration\nevictionHard:\n  imagefs.available: 5%\n"},
		"no final newline": {text: "kind: KubeletConfiguration"},
		"BOM and CRLF":     {text: "\uFEFFimageServiceEndpoint: ''\r\nkind: KubeletConfiguration\r\n"},
		"YAML with containerd as the endpoint": {
			text: "imageServiceEndpoint: unix:///var/run/containerd/containerd.sock\n",
		},
		"YAML with another image service": {
			text:         "---\n\"imageServiceEndpoint\": unix://" + sociSocket + " # lazy\nport: 1\n",
			wantUpstream: sociSocket,
		},
		"JSON":                        {text: "{\n    \"kind\": \"KubeletConfiguration\"\n}\n"},
		"JSON on one line":            {text: `{"kind":"KubeletConfiguration"}`},
		"JSON with an empty endpoint": {text: `{"kind": "KubeletConfiguration", "imageServiceEndpoint": ""}`},
		"JSON with another image service": {
			text:         `{"imageServiceEndpoint" : "unix://` + sociSocket + `", "port": 1}`,
			wantUpstream: sociSocket,
		},
	}
	for name, tc := range tests {
		t.Run(name, func(t *testing.T) {
			n := newTestNode(t, map[string]string{"kubelet": tc.text})
			_, err := n.applyFiles(onlyReserve)
			require.NoError(t, err)
			assert.Equal(t, gateEndpoint, n.layout().Kubelet.ImageEndpoint)
			cfg, _, err := config.ReadFile(n.path("gpuguard.toml"))
			require.NoError(t, err)
			assert.Equal(t, tc.wantUpstream, cfg.Reserve.Upstream)

			secondPlan, err := n.applyFiles(onlyReserve)
			require.NoError(t, err)
			assert.Empty(t, secondPlan.Files)

			_, err = n.applyFiles(Options{Remove: true})
			require.NoError(t, err)
			assert.Equal(t, tc.text, n.read("kubelet"))
			assert.NoFileExists(t, n.path("gpuguard.toml"))
		})
	}
}

func TestPlanRefusesAKubeletConfigThatCannotBeEditedSafely(t *testing.T) {
	for _, text := range []string{
		"kind: a\n---\nkind: b\n",
		"  kind: indented\n",
		"imageServiceEndpoint:\n  unix:///run/soci.sock\n",
		"kind: [\n",
	} {
		n := newTestNode(t, map[string]string{"kubelet": text})
		_, err := n.applyFiles(onlyReserve)
		require.ErrorContains(t, err, n.path("kubelet"), text)
		assert.Equal(t, text, n.read("kubelet"))
	}
}

func TestPlanEditsAndRestoresAHandWrittenGpuguardConfig(t *testing.T) {
	// The file has a byte order mark, CRLF line endings and no final newline.
	const original = "\uFEFF# mine\r\n" +
		"[reserve]\r\nmargin = \"10GB\"\r\nfloor = '10Gi'\r\n" +
		"[checkpoint]\r\nmode = 'audit'\r\nmax_hold = 90"
	n := newTestNode(t, map[string]string{"gpuguard.toml": original})
	opts := onlyReserve
	opts.Settings = []string{
		"reserve.margin=2%",
		`fence.exempt_namespaces=["a", "b"]`,
		"reserve.keep_recent = 90s",
		"reserve.remove_images=false",
		"checkpoint.defaults.checkpoint-signal=USR1",
		"kubelet.node_name=a\"\n[b]",
	}
	_, err := n.applyFiles(opts)
	require.NoError(t, err)

	got, _, err := config.ReadFile(n.path("gpuguard.toml"))
	require.NoError(t, err)
	assert.Equal(t, "2%", got.Reserve.Margin.String())
	assert.Equal(t, "10Gi", got.Reserve.Floor.String())
	assert.Equal(t, []string{"a", "b"}, got.Fence.ExemptNamespaces)
	assert.Equal(t, 90*time.Second, got.Reserve.KeepRecent.Duration)
	assert.False(t, got.Reserve.RemoveImages)
	assert.Equal(t, config.Off, got.Checkpoint.Mode)
	assert.Equal(t, "a\"\n[b]", got.Kubelet.NodeName)

	_, err = n.applyFiles(Options{Remove: true})
	require.NoError(t, err)
	assert.Equal(t, original, n.read("gpuguard.toml"))

	invalidSettings := map[string]string{
		"reserve.margin=lots": `"lots" is not a size`,
		"reserve.marign=1":    "unknown key",
		"margin":              "table.key=value",
	}
	for setting, wantErr := range invalidSettings {
		opts.Settings = []string{setting}
		_, err := n.applyFiles(opts)
		require.ErrorContains(t, err, wantErr)
	}
	assert.Equal(t, original, n.read("gpuguard.toml"))
}

// On EKS, nodeadm writes the endpoint from the node's user data into a drop-in at each boot.
func TestUninstallNamesADropInThatStillSetsTheGate(t *testing.T) {
	n := newTestNode(t, map[string]string{"kubelet": "{\"port\": 1}"})
	_, err := n.applyFiles(onlyReserve)
	require.NoError(t, err)

	require.NoError(t, statefile.Write(n.path("dir/40-nodeadm.conf"), []byte(endpointLine)))
	layout := n.layout()
	layout.Kubelet.DropInDir = n.path("dir")
	_, err = NewPlan(t.Context(), layout, Options{Remove: true})
	assert.ErrorContains(t, err, "40-nodeadm.conf")
}

func TestRaiseLogindDelayNeverLowersTheDelay(t *testing.T) {
	const wanted = 90 * time.Second
	withDelay := func(span string) string {
		return "[Login]\r\n#InhibitDelayMaxSec=1\r\nInhibitDelayMaxSec=" + span + "\r\n"
	}
	tests := map[string]struct {
		files map[string]string
		// wantDropIn is empty if no drop-in must be written.
		wantDropIn string
	}{
		"no files": {
			wantDropIn: "10-gpuguard.conf",
		},
		"shorter delay in the main file": {
			files:      map[string]string{"etc/logind.conf": withDelay("30")},
			wantDropIn: "10-gpuguard.conf",
		},
		"equal delay in the main file": {
			files: map[string]string{"etc/logind.conf": withDelay("1min 30s")},
		},
		"infinite delay": {
			files: map[string]string{"lib/logind.conf.d/a.conf": withDelay("infinity")},
		},
		"longer delay in kubelet's drop-in": {
			files: map[string]string{"etc/logind.conf.d/99-kubelet.conf": withDelay("5m")},
		},
		"shorter delay in Ubuntu's drop-in": {
			files:      map[string]string{"lib/logind.conf.d/unattended-upgrades.conf": withDelay("30")},
			wantDropIn: "unattended-upgrades_gpuguard.conf",
		},
		"longer delay in a masked drop-in": {
			files:      map[string]string{"lib/logind.conf.d/a.conf": withDelay("1h"), "etc/logind.conf.d/a.conf": ""},
			wantDropIn: "10-gpuguard.conf",
		},
		"invalid delay in a drop-in": {
			files: map[string]string{
				"etc/logind.conf":          withDelay("2h"),
				"etc/logind.conf.d/a.conf": withDelay("5 fortnights"),
			},
		},
	}
	for name, tc := range tests {
		t.Run(name, func(t *testing.T) {
			n := newTestNode(t, tc.files)
			dirs := n.layout().SystemdDirs
			files := draft{}
			require.NoError(t, raiseLogindDelay(files, dirs, wanted))

			var wantPaths []string
			if tc.wantDropIn != "" {
				wantPaths = []string{n.path("etc/logind.conf.d/" + tc.wantDropIn)}
			}
			assert.Equal(t, wantPaths, files.changedPaths(PartLogind))

			effective, _, err := readLogindDelay(files, dirs)
			require.NoError(t, err)
			assert.GreaterOrEqual(t, effective, wanted)
		})
	}
}

// containerd takes the node's cgroup driver from the first handler that has options.
func TestCloneHandlerHasOptionsOnlyIfTheBaseHasOptions(t *testing.T) {
	assert.NotContains(t, cloneHandler(table{"options": table{}}, "/shim"), "options")

	base := table{
		"pod_annotations": []any{"cdi.k8s.io/*"},
		"options":         table{"Root": ""},
		"snapshotter":     "soci",
	}
	clone := cloneHandler(base, "/shim")
	assert.Equal(t, table{"SystemdCgroup": false}, clone["options"])
	assert.Equal(t, []any{"cdi.k8s.io/*", "gpuguard.io/*"}, clone["pod_annotations"])
	assert.Equal(t, "soci", clone["snapshotter"])
}

func TestResolveConfigPathCorrectsK3sAndMicroK8sPaths(t *testing.T) {
	const defaultPath = "/etc/containerd/config.toml"
	const k3sPath = "k3s" + rancherContainerdConfig
	n := newTestNode(t, map[string]string{k3sPath: ""})

	assert.Equal(t, n.path(k3sPath), resolveConfigPath(n.path("k3s/data/1f2e/bin/k3s"), defaultPath))
	assert.Equal(t, defaultPath, resolveConfigPath("/opt/data/v2/bin/containerd", defaultPath))
	assert.Equal(t, "/var/snap/microk8s/current/args/containerd.toml",
		resolveConfigPath("/snap/microk8s/71/bin/containerd", "/var/snap/microk8s/71/args/containerd.toml"))
}

func TestMergeWithKeepsPreviousOptionsThatAreNotGiven(t *testing.T) {
	previous := Options{
		Without:  []Feature{Reserve},
		Mode:     config.Audit,
		Settings: []string{"fence.mode=enforce", "a.b=1"},
	}
	tests := []struct {
		opts      Options
		wantFlags string
	}{
		{
			opts:      Options{},
			wantFlags: `--without reserve --mode audit --set "fence.mode=enforce" --set "a.b=1"`,
		},
		{
			opts:      Options{Mode: config.Enforce},
			wantFlags: `--without reserve --mode enforce --set "a.b=1"`,
		},
		{
			opts:      Options{Without: []Feature{}, Settings: []string{"a.b = 2"}},
			wantFlags: `--mode audit --set "fence.mode=enforce" --set "a.b = 2"`,
		},
		{
			opts:      Options{Reset: true},
			wantFlags: "",
		},
	}
	for _, tc := range tests {
		assert.Equal(t, tc.wantFlags, tc.opts.mergeWith(previous).flags())
	}
}
