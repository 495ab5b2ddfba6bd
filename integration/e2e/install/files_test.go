package install

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/pelletier/go-toml/v2"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/cmd/gpuguard/install"
	"github.com/gpuguard/gpuguard/integration/installtest"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/containerd"
)

// The section of the CRI plugin in containerd's config file, in config version 2 and from config version 3.
const (
	criV2 = `plugins."io.containerd.grpc.v1.cri"`
	criV3 = `plugins."io.containerd.cri.v1.runtime"`
)

// handlerTable returns the TOML tables of a runc handler that uses the systemd cgroup driver and the given binary.
func handlerTable(section, name, binary string) string {
	table := section + ".containerd.runtimes." + name
	return "[" + table + "]\n" +
		"runtime_type = 'io.containerd.runc.v2' # stock\n" +
		"[" + table + ".options]\n" +
		"SystemdCgroup = true\n" +
		"BinaryName = '" + binary + "'\n"
}

// nvidiaAsDefault returns the TOML tables of the handlers "runc" and "nvidia", with "nvidia" as the default handler.
func nvidiaAsDefault(section string) string {
	return "[" + section + ".containerd]\ndefault_runtime_name = 'nvidia'\n" +
		handlerTable(section, "runc", "runc") +
		handlerTable(section, "nvidia", "/usr/bin/nvidia-container-runtime")
}

// dumpHandlers runs "containerd config dump" on a config file. It returns the handlers in the output, and the newest
// config version that this containerd binary supports. A missing file is treated as an empty file.
func dumpHandlers(t *testing.T, containerdBinary, configPath string) (handlers containerd.Handlers, version int) {
	t.Helper()
	if _, err := os.Stat(configPath); err != nil {
		configPath = os.DevNull
	}
	output := node.Must(t, node.Run, containerdBinary, "--config", configPath, "config", "dump")

	var dump struct {
		Version int
		Plugins map[string]struct {
			Containerd containerd.Handlers `toml:"containerd"`
		}
	}
	require.NoError(t, toml.Unmarshal([]byte(output), &dump))
	if dump.Version < 3 {
		return dump.Plugins["io.containerd.grpc.v1.cri"].Containerd, dump.Version
	}
	return dump.Plugins["io.containerd.cri.v1.runtime"].Containerd, dump.Version
}

// writeFiles writes files into a new temporary directory, and returns the directory. It replaces "DIR" in the
// contents with the path of the directory.
func writeFiles(t *testing.T, files map[string]string) string {
	t.Helper()
	dir := t.TempDir()
	for name, text := range files {
		require.NoError(t, node.WriteFile(filepath.Join(dir, name), strings.ReplaceAll(text, "DIR", dir)))
	}
	return dir
}

// writeConfig writes config.toml into a new temporary directory, and returns the path of the file.
func writeConfig(t *testing.T, text string) string {
	t.Helper()
	return writeFiles(t, map[string]string{"config.toml": text}) + "/config.toml"
}

// installOffline runs "gpuguard install --offline" twice, and checks that the second run changes no file. It returns
// the report of the first run. When the test ends, it uninstalls gpuguard and checks that dir is the same as before.
func installOffline(t *testing.T, dir string, flags ...string) install.Report {
	t.Helper()
	before := installtest.Snapshot(t, dir)
	t.Cleanup(func() { assert.Equal(t, before, installtest.Snapshot(t, dir)) })
	flags = append(flags, "--offline", "--output=json")
	runOnCleanup(t, gpuguard, append([]string{"uninstall"}, flags...)...)

	installArgs := append([]string{"install"}, flags...)
	var report install.Report
	require.NoError(t, json.Unmarshal([]byte(node.Must(t, gpuguard, installArgs...)), &report))
	assert.Contains(t, node.Must(t, gpuguard, installArgs...), `"files": []`)
	return report
}

// configCase is a set of containerd config files to which the installer must add the gpuguard handler.
type configCase struct {
	// version is the config version that containerd must support to read the files.
	version int
	files   map[string]string
	// wantBinary is the BinaryName that the gpuguard handler must copy from an existing handler, together with the
	// systemd cgroup driver. It is empty if the files define no handler.
	wantBinary string
}

func configCases() map[string]configCase {
	crunV2 := handlerTable(criV2, "runc", "crun")
	crunV3 := handlerTable(criV3, "runc", "crun")
	kataAsDefault := "[" + criV2 + ".containerd]\ndefault_runtime_name = 'kata'\n" +
		"[" + criV2 + ".containerd.runtimes.kata]\nruntime_type = 'io.containerd.kata.v2'\n"

	return map[string]configCase{
		"no file": {},
		"only comments": {
			files: map[string]string{"config.toml": "# nothing yet"},
		},
		"no handler": {
			version: 2,
			files:   map[string]string{"config.toml": "version = 2\n[" + criV2 + "]\nenable_selinux = false\n"},
		},
		"version 2": {
			version:    2,
			files:      map[string]string{"config.toml": "# mine\nversion = 2\n" + crunV2},
			wantBinary: "crun",
		},
		"version 3": {
			version:    3,
			files:      map[string]string{"config.toml": "version = 3\n" + crunV3},
			wantBinary: "crun",
		},
		"version 4": {
			version:    4,
			files:      map[string]string{"config.toml": "version = 4\n" + crunV3},
			wantBinary: "crun",
		},
		"CRLF": {
			version:    2,
			files:      map[string]string{"config.toml": strings.ReplaceAll("version = 2\n"+crunV2, "\n", "\r\n")},
			wantBinary: "crun",
		},
		"nvidia is the default": {
			version:    2,
			files:      map[string]string{"config.toml": "version = 2\n" + nvidiaAsDefault(criV2)},
			wantBinary: "/usr/bin/nvidia-container-runtime",
		},
		"nvidia is not the default": {
			version:    2,
			files:      map[string]string{"config.toml": "version = 2\n" + crunV2 + handlerTable(criV2, "nvidia", "nvidia")},
			wantBinary: "crun",
		},
		"kata is the default": {
			version:    2,
			files:      map[string]string{"config.toml": "version = 2\n" + kataAsDefault + crunV2},
			wantBinary: "crun",
		},
		"an import overrides the handlers": {
			version: 2,
			files: map[string]string{
				"config.toml":           "version = 2\nimports = ['DIR/conf.d/*.toml']\n" + crunV2,
				"conf.d/99-nvidia.toml": "version = 2\n" + nvidiaAsDefault(criV2),
			},
			wantBinary: "/usr/bin/nvidia-container-runtime",
		},
	}
}

func TestInstallAddsHandlerOnEachContainerd(t *testing.T) {
	installPackage(t)
	for release, containerdBinary := range node.ContainerdBinaries(t) {
		_, newestVersion := dumpHandlers(t, containerdBinary, os.DevNull)
		for name, tc := range configCases() {
			if tc.version > newestVersion {
				continue
			}
			t.Run(release+"/"+name, func(t *testing.T) {
				testInstallAddsHandler(t, containerdBinary, tc)
			})
		}
	}
}

func testInstallAddsHandler(t *testing.T, containerdBinary string, tc configCase) {
	t.Helper()
	dir := writeFiles(t, tc.files)
	configPath := dir + "/config.toml"
	before, _ := dumpHandlers(t, containerdBinary, configPath)
	installOffline(t, dir, "--containerd-binary", containerdBinary, "--containerd-config", configPath, "--kubelet-config", dir)
	after, _ := dumpHandlers(t, containerdBinary, configPath)

	handler := after.ByName["gpuguard"]
	assert.Equal(t, containerd.RuncType, handler.Type)
	assert.Equal(t, "/usr/bin/containerd-shim-gpuguard-v2", handler.Path)
	assert.Empty(t, handler.MissingAnnotationConfig())
	wantCopiedOptions := tc.wantBinary != ""
	assert.Equal(t, wantCopiedOptions, handler.SystemdCgroup())
	if wantCopiedOptions {
		assert.Equal(t, tc.wantBinary, handler.Options["BinaryName"])
	}

	delete(after.ByName, "gpuguard")
	assert.Equal(t, before, after, "the other handlers must not change")
	for name, text := range tc.files {
		original := strings.ReplaceAll(text, "DIR", dir)
		current := readFile(t, filepath.Join(dir, name))
		assert.True(t, strings.HasPrefix(current, original), "%s must keep its original lines", name)
	}
}

func TestInstallRejectsBadConfigAndChangesNothing(t *testing.T) {
	installPackage(t)
	tests := []struct {
		config    string
		wantError string
	}{
		{config: "version = 2\n[plugins\n", wantError: "config.toml: line 2:"},
		{config: "disabled_plugins = ['cri']\n", wantError: "CRI plugin is off"},
		{config: "version = 9\n", wantError: "config dump"},
		{config: "version = 3\nimports = ['gone.toml']\n", wantError: "gone.toml, which does not exist"},
		{config: "version = 3\n# BEGIN gpuguard\n", wantError: `has lost its "# END gpuguard"`},
		{
			config:    "version = 3\n" + handlerTable(criV3, "gpuguard", "runc"),
			wantError: `already has a handler "gpuguard", which needs pod_annotations`,
		},
		{
			config:    "version = 3\n[" + criV3 + ".containerd]\nruntimes = { runc = { runtime_type = 'io.containerd.runc.v2' } }\n",
			wantError: "cannot add the handler to",
		},
		{config: strings.Repeat("#\n", 1<<20), wantError: "larger than the limit of 1 MiB"},
	}
	for _, tc := range tests {
		configPath := writeConfig(t, tc.config)
		before := installtest.SnapshotConfig(t)
		assert.Contains(t, mustFail(t, gpuguard, "install", "--offline", "--containerd-config", configPath), tc.wantError)
		// assert.Equal would print a diff of the 2 MiB file on failure.
		assert.True(t, tc.config == readFile(t, configPath), "the config file must not change")
		assert.Equal(t, before, installtest.SnapshotConfig(t))
	}
}

func TestInstallKeepsSymlinkAndFileMode(t *testing.T) {
	installPackage(t)
	dir := writeFiles(t, map[string]string{"real.toml": "version = 3\n"})
	require.NoError(t, os.Symlink("real.toml", dir+"/config.toml"))
	require.NoError(t, os.Chmod(dir+"/real.toml", 0o600))

	installOffline(t, dir, "--containerd-config", dir+"/config.toml", "--kubelet-config", dir)
	assert.Regexp(t, `(?s)^-rw-------\n.*runtimes.gpuguard`, installtest.Snapshot(t, dir)[dir+"/real.toml"])
}
