package install

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/kubelet"
	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/internal/statefile"
)

// onlyReserve needs no containerd, whose files the end-to-end tests cover.
var onlyReserve = Options{Without: []Feature{Fence, Checkpoint}}

type scratch struct {
	t   *testing.T
	dir string
}

func newScratch(t *testing.T, files map[string]string) scratch {
	t.Helper()
	s := scratch{t, t.TempDir()}
	for name, text := range files {
		require.NoError(t, statefile.Write(s.path(name), []byte(text)))
	}
	return s
}

func (s scratch) path(name string) string { return filepath.Join(s.dir, name) }

func (s scratch) read(name string) string {
	text, _ := os.ReadFile(s.path(name))
	return string(text)
}

func (s scratch) site() NodeLayout {
	site := NodeLayout{
		Distribution: Stock, Offline: true, Containerd: Containerd{Config: s.path("containerd.toml"), Socket: defaultSocket},
		ConfigFile: s.path("settings.toml"), RecordFile: s.path("record.json"), SystemdDirs: []string{s.path("etc"), s.path("lib")},
	}
	if paths.Exists(s.path("kubelet")) {
		k, err := kubelet.FromFiles(s.path("kubelet"), "")
		site.Kubelet, site.kubeletErr = k.Startup, err
	}
	return site
}

// grant writes a plan's files, and touches no service.
func (s scratch) grant(wish Options) (*Plan, error) {
	plan, err := NewPlan(s.t.Context(), s.site(), wish)
	if err != nil {
		return nil, err
	}
	r := &applier{Plan: plan}
	require.NoError(s.t, r.saveRecord(s.t.Context()))
	return plan, r.write(PartGpuguard, PartKubelet, PartLogind)
}

func TestKubeletsFileIsEditedAndRestored(t *testing.T) {
	const soci = "/run/soci.sock"
	for name, c := range map[string]struct{ text, upstream string }{
		"YAML":               {"# mine\nkind: KubeletConfiguration\nevictionHard:\n  imagefs.available: 5%\n", ""},
		"no final newline":   {"kind: KubeletConfiguration", ""},
		"BOM and CRLF":       {"\uFEFFimageServiceEndpoint: ''\r\nkind: KubeletConfiguration\r\n", ""},
		"containerd's own":   {"imageServiceEndpoint: unix:///var/run/containerd/containerd.sock\n", ""},
		"taken":              {"---\n\"imageServiceEndpoint\": unix://" + soci + " # lazy\nport: 1\n", soci},
		"JSON":               {"{\n    \"kind\": \"KubeletConfiguration\"\n}\n", ""},
		"JSON in a line":     {`{"kind":"KubeletConfiguration"}`, ""},
		"JSON with it empty": {`{"kind": "KubeletConfiguration", "imageServiceEndpoint": ""}`, ""},
		"JSON with it taken": {`{"imageServiceEndpoint" : "unix://` + soci + `", "port": 1}`, soci},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScratch(t, map[string]string{"kubelet": c.text})
			_, err := s.grant(onlyReserve)
			require.NoError(t, err)
			assert.Equal(t, gateEndpoint, s.site().Kubelet.ImageEndpoint)
			settings, _, err := config.ReadFile(s.path("settings.toml"))
			require.NoError(t, err)
			assert.Equal(t, c.upstream, settings.Reserve.Upstream)

			again, err := s.grant(onlyReserve)
			require.NoError(t, err)
			assert.Empty(t, again.Files)
			_, err = s.grant(Options{Remove: true})
			require.NoError(t, err)
			assert.Equal(t, c.text, s.read("kubelet"))
			assert.NoFileExists(t, s.path("settings.toml"))
		})
	}
}

func TestAKubeletFileThatCannotBeEditedSafelyIsRefused(t *testing.T) {
	for _, text := range []string{"kind: a\n---\nkind: b\n", "  kind: indented\n", "imageServiceEndpoint:\n  unix:///run/soci.sock\n", "kind: [\n"} {
		s := newScratch(t, map[string]string{"kubelet": text})
		_, err := s.grant(onlyReserve)
		require.ErrorContains(t, err, s.path("kubelet"), text)
		assert.Equal(t, text, s.read("kubelet"))
	}
}

func TestSettingsAsPeopleSaveThem(t *testing.T) {
	const own = "\uFEFF# mine\r\n[reserve]\r\nmargin = \"10GB\"\r\nfloor = '10Gi'\r\n[checkpoint]\r\nmode = 'audit'\r\nmax_hold = 90"
	s := newScratch(t, map[string]string{"settings.toml": own})
	wish := onlyReserve
	wish.Settings = []string{"reserve.margin=2%", `fence.exempt_namespaces=["a", "b"]`, "reserve.keep_recent = 90s", "reserve.remove_images=false", "checkpoint.defaults.checkpoint-signal=USR1", "kubelet.node_name=a\"\n[b]"}
	_, err := s.grant(wish)
	require.NoError(t, err)
	got, _, err := config.ReadFile(s.path("settings.toml"))
	require.NoError(t, err)
	assert.Equal(t, []any{"2%", "10Gi", []string{"a", "b"}, 90 * time.Second, false, config.Off, "a\"\n[b]"},
		[]any{got.Reserve.Margin.String(), got.Reserve.Floor.String(), got.Fence.ExemptNamespaces, got.Reserve.KeepRecent.Duration, got.Reserve.RemoveImages, got.Checkpoint.Mode, got.Kubelet.NodeName})
	_, err = s.grant(Options{Remove: true})
	require.NoError(t, err)
	assert.Equal(t, own, s.read("settings.toml"))

	for setting, want := range map[string]string{"reserve.margin=lots": `"lots" is not a size`, "reserve.marign=1": "unknown key", "margin": "table.key=value"} {
		wish.Settings = []string{setting}
		_, err := s.grant(wish)
		require.ErrorContains(t, err, want)
	}
	assert.Equal(t, own, s.read("settings.toml"))
}

func TestLogindsDelayIsRaisedAndNeverLowered(t *testing.T) {
	delay := func(span string) string {
		return "[Login]\r\n#InhibitDelayMaxSec=1\r\nInhibitDelayMaxSec=" + span + "\r\n"
	}
	for name, c := range map[string]struct {
		files map[string]string
		want  string
	}{
		"stock":               {nil, "10-gpuguard.conf"},
		"a short main file":   {map[string]string{"etc/logind.conf": delay("30")}, "10-gpuguard.conf"},
		"a long main file":    {map[string]string{"etc/logind.conf": delay("1min 30s")}, ""},
		"infinity":            {map[string]string{"lib/logind.conf.d/a.conf": delay("infinity")}, ""},
		"kubelet's is longer": {map[string]string{"etc/logind.conf.d/99-kubelet.conf": delay("5m")}, ""},
		"Ubuntu's":            {map[string]string{"lib/logind.conf.d/unattended-upgrades.conf": delay("30")}, "unattended-upgrades_gpuguard.conf"},
		"a masked one":        {map[string]string{"lib/logind.conf.d/a.conf": delay("1h"), "etc/logind.conf.d/a.conf": ""}, "10-gpuguard.conf"},
		"one that is no span": {map[string]string{"etc/logind.conf": delay("2h"), "etc/logind.conf.d/a.conf": delay("5 fortnights")}, ""},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScratch(t, c.files)
			p := &Plan{layout: s.site(), draft: draft{}}
			require.NoError(t, p.planLogind(90*time.Second))
			assert.Equal(t, c.want, strings.TrimPrefix(strings.Join(p.draft.changed(PartLogind), ""), s.path("etc/logind.conf.d")+"/"))
			inForce, _, err := p.logindDelay()
			require.NoError(t, err)
			assert.GreaterOrEqual(t, inForce, 90*time.Second)
		})
	}
}

// The first handler with options decides the node's cgroup driver.
func TestTheCloneHasOptionsExactlyIfItsModelHas(t *testing.T) {
	assert.NotContains(t, cloneHandler(table{"options": table{}}, "/shim"), "options")
	clone := cloneHandler(table{"pod_annotations": []any{"cdi.k8s.io/*"}, "options": table{"Root": ""}, "snapshotter": "soci"}, "/shim")
	assert.Equal(t, table{"SystemdCgroup": false}, clone["options"])
	assert.Equal(t, []any{"cdi.k8s.io/*", "gpuguard.io/*"}, clone["pod_annotations"])
	assert.Equal(t, "soci", clone["snapshotter"])
}

func TestConfigOfAHiddenCommandLine(t *testing.T) {
	s := newScratch(t, map[string]string{"k3s" + rancherConfig: ""})
	assert.Equal(t, s.path("k3s"+rancherConfig), resolveConfigPath(s.path("k3s/data/1f2e/bin/k3s"), "/etc/containerd/config.toml"))
	assert.Equal(t, "/etc/containerd/config.toml", resolveConfigPath("/opt/data/v2/bin/containerd", "/etc/containerd/config.toml"))
	assert.Equal(t, "/var/snap/microk8s/current/args/containerd.toml", resolveConfigPath("/snap/microk8s/71/bin/containerd", "/var/snap/microk8s/71/args/containerd.toml"))
}

func TestAWishKeepsEarlierChoicesThatItLeavesOut(t *testing.T) {
	earlier := Options{Without: []Feature{Reserve}, Mode: config.Audit, Settings: []string{"fence.mode=enforce", "a.b=1"}}
	for want, wish := range map[string]Options{
		`--without reserve --mode audit --set "fence.mode=enforce" --set "a.b=1"`: {},
		`--without reserve --mode enforce --set "a.b=1"`:                          {Mode: config.Enforce},
		`--mode audit --set "fence.mode=enforce" --set "a.b = 2"`:                 {Without: []Feature{}, Settings: []string{"a.b = 2"}},
		``: {Reset: true},
	} {
		assert.Equal(t, want, wish.mergeWith(earlier).flags())
	}
}

// On EKS, nodeadm writes the endpoint from the node's user data at each boot.
func TestAnEndpointInAnotherFileIsNamed(t *testing.T) {
	s := newScratch(t, map[string]string{"kubelet": "{\"port\": 1}"})
	_, err := s.grant(onlyReserve)
	require.NoError(t, err)
	require.NoError(t, statefile.Write(s.path("dir/40-nodeadm.conf"), []byte(endpointLine)))
	site := s.site()
	site.Kubelet.DropInDir = s.path("dir")
	_, err = NewPlan(t.Context(), site, Options{Remove: true})
	assert.ErrorContains(t, err, "40-nodeadm.conf")
}
