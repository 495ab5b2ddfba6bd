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

const (
	v2 = `plugins."io.containerd.grpc.v1.cri"`
	v3 = `plugins."io.containerd.cri.v1.runtime"`
)

func handlerTable(section, name, binary string) string {
	table := section + ".containerd.runtimes." + name
	return "[" + table + "]\nruntime_type = 'io.containerd.runc.v2' # stock\n[" + table + ".options]\nSystemdCgroup = true\nBinaryName = '" + binary + "'\n"
}

func nvidiaAsDefault(section string) string {
	return "[" + section + ".containerd]\ndefault_runtime_name = 'nvidia'\n" + handlerTable(section, "runc", "runc") + handlerTable(section, "nvidia", "/usr/bin/nvidia-container-runtime")
}

// dumped returns the handlers that a containerd itself makes of a file, and the newest version that it reads.
func dumped(t *testing.T, program, config string) (handlers containerd.Handlers, version int) {
	t.Helper()
	if _, err := os.Stat(config); err != nil {
		config = os.DevNull
	}
	var dump struct {
		Version int
		Plugins map[string]struct {
			Containerd containerd.Handlers `toml:"containerd"`
		}
	}
	require.NoError(t, toml.Unmarshal([]byte(node.Must(t, node.Run, program, "--config", config, "config", "dump")), &dump))
	if dump.Version < 3 {
		return dump.Plugins["io.containerd.grpc.v1.cri"].Containerd, dump.Version
	}
	return dump.Plugins["io.containerd.cri.v1.runtime"].Containerd, dump.Version
}

func writeFiles(t *testing.T, files map[string]string) (dir string) {
	t.Helper()
	dir = t.TempDir()
	for name, text := range files {
		require.NoError(t, node.WriteFile(filepath.Join(dir, name), strings.ReplaceAll(text, "DIR", dir)))
	}
	return dir
}

// installOffline checks that a second run changes nothing, and at the end that uninstall leaves the directory as it was.
func installOffline(t *testing.T, dir string, flags ...string) (report install.Report) {
	t.Helper()
	before := installtest.Snapshot(t, dir)
	t.Cleanup(func() { assert.Equal(t, before, installtest.Snapshot(t, dir)) })
	flags = append(flags, "--offline", "--output=json")
	later(t, gpuguard, append([]string{"uninstall"}, flags...)...)
	require.NoError(t, json.Unmarshal([]byte(node.Must(t, gpuguard, append([]string{"install"}, flags...)...)), &report))
	assert.Contains(t, node.Must(t, gpuguard, append([]string{"install"}, flags...)...), `"files": []`)
	return report
}

func TestSettingsFilesOnEachContainerd(t *testing.T) {
	withPackage(t)
	for release, program := range node.Containerds(t) {
		_, newest := dumped(t, program, os.DevNull)
		for name, c := range map[string]struct {
			version int
			files   map[string]string
			// binary is the BinaryName that the clone must have, with the systemd driver.
			binary string
		}{
			"no file":          {0, nil, ""},
			"only comments":    {0, map[string]string{"config.toml": "# nothing yet"}, ""},
			"no handler":       {2, map[string]string{"config.toml": "version = 2\n[" + v2 + "]\nenable_selinux = false\n"}, ""},
			"version 2":        {2, map[string]string{"config.toml": "# mine\nversion = 2\n" + handlerTable(v2, "runc", "crun")}, "crun"},
			"version 3":        {3, map[string]string{"config.toml": "version = 3\n" + handlerTable(v3, "runc", "crun")}, "crun"},
			"version 4":        {4, map[string]string{"config.toml": "version = 4\n" + handlerTable(v3, "runc", "crun")}, "crun"},
			"CRLF":             {2, map[string]string{"config.toml": strings.ReplaceAll("version = 2\n"+handlerTable(v2, "runc", "crun"), "\n", "\r\n")}, "crun"},
			"NVIDIA's default": {2, map[string]string{"config.toml": "version = 2\n" + nvidiaAsDefault(v2)}, "/usr/bin/nvidia-container-runtime"},
			"NVIDIA's beside":  {2, map[string]string{"config.toml": "version = 2\n" + handlerTable(v2, "runc", "crun") + handlerTable(v2, "nvidia", "nvidia")}, "crun"},
			"Kata's default": {2, map[string]string{"config.toml": "version = 2\n[" + v2 + ".containerd]\ndefault_runtime_name = 'kata'\n[" + v2 +
				".containerd.runtimes.kata]\nruntime_type = 'io.containerd.kata.v2'\n" + handlerTable(v2, "runc", "crun")}, "crun"},
			"the import trap": {2, map[string]string{
				"config.toml":           "version = 2\nimports = ['DIR/conf.d/*.toml']\n" + handlerTable(v2, "runc", "crun"),
				"conf.d/99-nvidia.toml": "version = 2\n" + nvidiaAsDefault(v2),
			}, "/usr/bin/nvidia-container-runtime"},
		} {
			if c.version > newest {
				continue
			}
			t.Run(release+"/"+name, func(t *testing.T) {
				dir := writeFiles(t, c.files)
				config := dir + "/config.toml"
				before, _ := dumped(t, program, config)
				installOffline(t, dir, "--containerd-binary", program, "--containerd-config", config, "--kubelet-config", dir)
				after, _ := dumped(t, program, config)
				handler := after.ByName["gpuguard"]
				assert.Equal(t, containerd.RuncType, handler.Type)
				assert.Equal(t, "/usr/bin/containerd-shim-gpuguard-v2", handler.Path)
				assert.Empty(t, handler.MissingAnnotationConfig())
				if assert.Equal(t, c.binary != "", handler.SystemdCgroup()) && c.binary != "" {
					assert.Equal(t, c.binary, handler.Options["BinaryName"])
				}
				delete(after.ByName, "gpuguard")
				assert.Equal(t, before, after, "the other handlers")
				for name, text := range c.files {
					assert.True(t, strings.HasPrefix(read(t, filepath.Join(dir, name)), strings.ReplaceAll(text, "DIR", dir)), "%s keeps its lines", name)
				}
			})
		}
	}
}

func TestBadFilesAreNamedAndLeftAlone(t *testing.T) {
	withPackage(t)
	for text, want := range map[string]string{
		"version = 2\n[plugins\n":                              "config.toml: line 2:",
		"disabled_plugins = ['cri']\n":                         "CRI plugin is off",
		"version = 9\n":                                        "config dump",
		"version = 3\nimports = ['gone.toml']\n":               "gone.toml, which does not exist",
		"version = 3\n# BEGIN gpuguard\n":                      `has lost its "# END gpuguard"`,
		"version = 3\n" + handlerTable(v3, "gpuguard", "runc"): `already has a handler "gpuguard", which needs pod_annotations`,
		"version = 3\n[" + v3 + ".containerd]\nruntimes = { runc = { runtime_type = 'io.containerd.runc.v2' } }\n": "cannot add the handler to",
		strings.Repeat("#\n", 1<<20): "larger than the limit of 1 MiB",
	} {
		dir := writeFiles(t, map[string]string{"config.toml": text})
		before := installtest.Configuration(t)
		assert.Contains(t, refused(t, gpuguard, "install", "--offline", "--containerd-config", dir+"/config.toml"), want)
		assert.True(t, text == read(t, dir+"/config.toml"))
		assert.Equal(t, before, installtest.Configuration(t))
	}
}

func TestALinkAndAModeAreKept(t *testing.T) {
	withPackage(t)
	dir := writeFiles(t, map[string]string{"real.toml": "version = 3\n"})
	require.NoError(t, os.Symlink("real.toml", dir+"/config.toml"))
	require.NoError(t, os.Chmod(dir+"/real.toml", 0o600))
	installOffline(t, dir, "--containerd-config", dir+"/config.toml", "--kubelet-config", dir)
	assert.Regexp(t, `(?s)^-rw-------\n.*runtimes.gpuguard`, installtest.Snapshot(t, dir)[dir+"/real.toml"])
}
