package install

import (
	"os"
	"strings"
	"testing"
	"text/template"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"sigs.k8s.io/yaml"

	"github.com/gpuguard/gpuguard/cmd/gpuguard/install"
	"github.com/gpuguard/gpuguard/integration/node"
)

// These tests do not run any Kubernetes distribution. They create each distribution's directory layout, generate
// containerd's config file as the distribution's documentation describes, and let a real containerd read the file.

// assertHandlerConfigured checks that containerd finds the gpuguard handler in a config file, and that both this
// handler and the runc handler use the systemd cgroup driver.
func assertHandlerConfigured(t *testing.T, configPath string) {
	t.Helper()
	handlers, _ := dumpHandlers(t, "containerd", configPath)
	assert.True(t, handlers.ByName["gpuguard"].IsGuarded())
	assert.True(t, handlers.ByName["gpuguard"].SystemdCgroup())
	assert.True(t, handlers.ByName["runc"].SystemdCgroup(), "the distribution's own config must be kept")
}

// baseConfig is the containerd config that a distribution generates without gpuguard.
var baseConfig = "version = 3\n" + handlerTable(criV3, "runc", "runc")

// renderRancherTemplate renders a containerd config template as k3s and RKE2 do, and returns the path of the result.
func renderRancherTemplate(t *testing.T, text string) string {
	t.Helper()
	userTemplate := template.Must(template.New("user").Parse(text))
	templates := template.Must(userTemplate.New("base").Parse(baseConfig))
	var rendered strings.Builder
	require.NoError(t, templates.ExecuteTemplate(&rendered, "user", struct{ SystemdCgroup bool }{true}))
	return writeConfig(t, rendered.String())
}

func TestInstallOnRancherLayouts(t *testing.T) {
	installPackage(t)
	const configDir = "/agent/etc/containerd/"
	binaryFlag := "--containerd-binary=" + node.ContainerdBinaries(t)["current"]

	t.Run("k3s with a template", func(t *testing.T) {
		dir := writeFiles(t, map[string]string{
			"k3s" + configDir + "config.toml":                   baseConfig,
			"k3s/agent/etc/kubelet.conf.d/00-k3s-defaults.conf": "{}",
		})
		configPath := dir + "/k3s" + configDir + "config.toml"
		report := installOffline(t, dir, binaryFlag, "--containerd-config="+configPath)
		assert.Equal(t, install.K3s, report.Distribution)
		assert.Equal(t, baseConfig, readFile(t, configPath), "the installer must not edit a file that k3s overwrites")

		renderedPath := renderRancherTemplate(t, readFile(t, dir+"/k3s"+configDir+"config-v3.toml.tmpl"))
		assertHandlerConfigured(t, renderedPath)
		assert.Contains(t, readFile(t, dir+"/k3s/agent/etc/kubelet.conf.d/zz-gpuguard.conf"), "imageServiceEndpoint")
		assert.Contains(t, node.Must(t, gpuguard, "config", "check"), "/run/k3s/containerd/containerd.sock")

		replaceFile(t, configPath, readFile(t, renderedPath))
		output := node.Must(t, gpuguard, "install", "--offline", binaryFlag, "--containerd-config="+configPath)
		assert.Contains(t, output, "Nothing to change.", "after k3s has rendered the template")
	})

	t.Run("RKE2 with drop-ins", func(t *testing.T) {
		imports := "imports = ['DIR/rke2" + configDir + "config-v3.toml.d/*.toml']\n"
		dir := writeFiles(t, map[string]string{"rke2" + configDir + "config.toml": imports + baseConfig})
		configPath := dir + "/rke2" + configDir + "config.toml"
		report := installOffline(t, dir, binaryFlag, "--containerd-config="+configPath)
		assert.Equal(t, install.RKE2, report.Distribution)
		assert.NoFileExists(t, dir+"/rke2"+configDir+"config-v3.toml.tmpl")
		assertHandlerConfigured(t, configPath)

		dropIn := readFile(t, "/etc/rancher/rke2/config.yaml.d/zz-gpuguard.yaml")
		var rke2Config map[string][]string
		require.NoError(t, yaml.Unmarshal([]byte(dropIn), &rke2Config))
		want := map[string][]string{"kubelet-arg+": {"image-service-endpoint=unix:///run/gpuguard/gate.sock"}}
		assert.Equal(t, want, rke2Config)
	})

	t.Run("k3s before its first start", func(t *testing.T) {
		installOffline(t, "/var/lib/rancher", "--distribution=k3s")
		v3Template := readFile(t, "/var/lib/rancher/k3s"+configDir+"config-v3.toml.tmpl")
		assertHandlerConfigured(t, renderRancherTemplate(t, v3Template))
		assert.Contains(t, readFile(t, "/var/lib/rancher/k3s"+configDir+"config.toml.tmpl"), criV2)
	})

	t.Run("print", func(t *testing.T) {
		output := node.Must(t, gpuguard, "install", "--print", "--distribution=k3s")
		containerdPart, kubeletPart, _ := strings.Cut(output, "\n\n")
		assertHandlerConfigured(t, renderRancherTemplate(t, containerdPart))
		assert.Contains(t, kubeletPart, "# For /etc/rancher/k3s/config.yaml.d/zz-gpuguard.yaml")
	})

	assert.NoDirExists(t, "/etc/rancher")
}

func TestInstallOnK0sLayout(t *testing.T) {
	installPackage(t)
	binaryFlag := "--containerd-binary=" + node.ContainerdBinaries(t)["current"]

	t.Run("from 1.36", func(t *testing.T) {
		dir := writeFiles(t, map[string]string{
			"k0s/containerd.toml": "# k0s_managed=true\nimports = ['DIR/k0s/containerd.d/*.toml']\n" + baseConfig,
		})
		configPath := dir + "/k0s/containerd.toml"
		report := installOffline(t, dir, binaryFlag, "--containerd-config="+configPath)
		assertHandlerConfigured(t, configPath)
		assert.Contains(t, strings.Join(report.ToDo, ""), "--kubelet-extra-args")
	})

	t.Run("before 1.36", func(t *testing.T) {
		dir := writeFiles(t, map[string]string{
			"k0s/containerd.toml":     "# k0s_managed=true\nversion = 2\nimports = ['DIR/run/containerd-cri.toml']\n",
			"run/containerd-cri.toml": "version = 2\n" + handlerTable(criV2, "runc", "runc"),
		})
		configPath := dir + "/k0s/containerd.toml"
		installOffline(t, dir, binaryFlag, "--containerd-config="+configPath)
		dropIn, isVersion2 := strings.CutPrefix(readFile(t, dir+"/k0s/containerd.d/gpuguard.toml"), "version = 2")
		require.True(t, isVersion2)

		// Merge the drop-in into the imported file, as k0s does.
		mergedPath := dir + "/run/containerd-cri.toml"
		replaceFile(t, mergedPath, readFile(t, mergedPath)+dropIn)
		assertHandlerConfigured(t, configPath)
	})
}

func TestInstallOnMicroK8sLayout(t *testing.T) {
	installPackage(t)
	configTemplate := "version = 2\n[" + criV2 + ".containerd]\ndefault_runtime_name = \"${RUNTIME}\"\n" +
		handlerTable(criV2, "runc", "runc")
	render := strings.NewReplacer("${RUNTIME}", "runc").Replace
	dir := writeFiles(t, map[string]string{
		"microk8s/args/containerd-template.toml": configTemplate,
		"microk8s/args/containerd.toml":          render(configTemplate),
		"microk8s/args/kubelet":                  "--kubeconfig=${SNAP_DATA}/credentials/kubelet.config\n",
	})
	argsDir := dir + "/microk8s/args/"
	configPath := argsDir + "containerd.toml"
	installOffline(t, dir, "--containerd-binary="+node.ContainerdBinaries(t)["current"], "--containerd-config="+configPath)

	replaceFile(t, configPath, render(readFile(t, argsDir+"containerd-template.toml")))
	assertHandlerConfigured(t, configPath)
	assert.Contains(t, readFile(t, argsDir+"kubelet"), "\n--image-service-endpoint=unix:///run/gpuguard/gate.sock\n")
}

func TestInstallOnEKSPrintsNodeConfig(t *testing.T) {
	installPackage(t)
	require.NoError(t, os.Symlink("/bin/true", "/usr/bin/nodeadm"))
	runOnCleanup(t, node.Run, "rm", "/usr/bin/nodeadm")

	var nodeConfig struct {
		Kind string
		Spec struct {
			Containerd struct{ Config string }
			Kubelet    struct{ Config map[string]string }
		}
	}
	require.NoError(t, yaml.Unmarshal([]byte(node.Must(t, gpuguard, "install", "--print")), &nodeConfig))
	assert.Equal(t, "NodeConfig", nodeConfig.Kind)
	wantKubeletConfig := map[string]string{"imageServiceEndpoint": "unix:///run/gpuguard/gate.sock"}
	assert.Equal(t, wantKubeletConfig, nodeConfig.Spec.Kubelet.Config)
	assertHandlerConfigured(t, writeConfig(t, baseConfig+nodeConfig.Spec.Containerd.Config))

	report := installOffline(t, "/etc/containerd")
	assert.Equal(t, node.BareContainerdConfig(), readFile(t, node.ContainerdConfigFile),
		"the installer must not edit a file that nodeadm overwrites")
	assert.Contains(t, strings.Join(report.ToDo, ""), "--print")
	assert.Equal(t, "enabled\n", node.Must(t, systemctl, "is-enabled", "gpuguard-gate.socket"))
}
