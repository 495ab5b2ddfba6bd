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

// No distribution runs here. These tests have their layouts, make containerd's file
// as their documentation says that they do, and have a real containerd read it.

func assertHandlerIn(t *testing.T, config string) {
	t.Helper()
	handlers, _ := dumped(t, "containerd", config)
	assert.True(t, handlers.ByName["gpuguard"].IsGuarded())
	assert.True(t, handlers.ByName["gpuguard"].SystemdCgroup())
	assert.True(t, handlers.ByName["runc"].SystemdCgroup(), "the distribution's own settings")
}

var rancherBase = "version = 3\n" + handlerTable(v3, "runc", "runc")

func renderRancher(t *testing.T, text string) (config string) {
	t.Helper()
	var rendered strings.Builder
	user := template.Must(template.Must(template.New("user").Parse(text)).New("base").Parse(rancherBase))
	require.NoError(t, user.ExecuteTemplate(&rendered, "user", struct{ SystemdCgroup bool }{true}))
	return writeFiles(t, map[string]string{"config.toml": rendered.String()}) + "/config.toml"
}

func TestRancherLayouts(t *testing.T) {
	withPackage(t)
	const etc = "/agent/etc/containerd/"
	containerd := "--containerd-binary=" + node.Containerds(t)["current"]
	t.Run("k3s with a template", func(t *testing.T) {
		dir := writeFiles(t, map[string]string{"k3s" + etc + "config.toml": rancherBase, "k3s/agent/etc/kubelet.conf.d/00-k3s-defaults.conf": "{}"})
		report := installOffline(t, dir, containerd, "--containerd-config="+dir+"/k3s"+etc+"config.toml")
		assert.Equal(t, install.K3s, report.Distribution)
		assert.Equal(t, rancherBase, read(t, dir+"/k3s"+etc+"config.toml"), "k3s would overwrite it")
		rendered := renderRancher(t, read(t, dir+"/k3s"+etc+"config-v3.toml.tmpl"))
		assertHandlerIn(t, rendered)
		assert.Contains(t, read(t, dir+"/k3s/agent/etc/kubelet.conf.d/zz-gpuguard.conf"), "imageServiceEndpoint")
		assert.Contains(t, node.Must(t, gpuguard, "config", "check"), "/run/k3s/containerd/containerd.sock")

		replaceFile(t, dir+"/k3s"+etc+"config.toml", read(t, rendered))
		assert.Contains(t, node.Must(t, gpuguard, "install", "--offline", containerd, "--containerd-config="+dir+"/k3s"+etc+"config.toml"), "Nothing to change.", "once k3s has started")
	})
	t.Run("RKE2 with drop-ins", func(t *testing.T) {
		dir := writeFiles(t, map[string]string{"rke2" + etc + "config.toml": "imports = ['DIR/rke2" + etc + "config-v3.toml.d/*.toml']\n" + rancherBase})
		report := installOffline(t, dir, containerd, "--containerd-config="+dir+"/rke2"+etc+"config.toml")
		assert.Equal(t, install.RKE2, report.Distribution)
		assert.NoFileExists(t, dir+"/rke2"+etc+"config-v3.toml.tmpl")
		assertHandlerIn(t, dir+"/rke2"+etc+"config.toml")
		var settings map[string][]string
		require.NoError(t, yaml.Unmarshal([]byte(read(t, "/etc/rancher/rke2/config.yaml.d/zz-gpuguard.yaml")), &settings))
		assert.Equal(t, map[string][]string{"kubelet-arg+": {"image-service-endpoint=unix:///run/gpuguard/gate.sock"}}, settings)
	})
	t.Run("k3s before its first start", func(t *testing.T) {
		installOffline(t, "/var/lib/rancher", "--distribution=k3s")
		assertHandlerIn(t, renderRancher(t, read(t, "/var/lib/rancher/k3s"+etc+"config-v3.toml.tmpl")))
		assert.Contains(t, read(t, "/var/lib/rancher/k3s"+etc+"config.toml.tmpl"), v2)
	})
	t.Run("print", func(t *testing.T) {
		handler, kubelet, _ := strings.Cut(node.Must(t, gpuguard, "install", "--print", "--distribution=k3s"), "\n\n")
		assertHandlerIn(t, renderRancher(t, handler))
		assert.Contains(t, kubelet, "# For /etc/rancher/k3s/config.yaml.d/zz-gpuguard.yaml")
	})
	assert.NoDirExists(t, "/etc/rancher")
}

func TestK0sLayout(t *testing.T) {
	withPackage(t)
	containerd := "--containerd-binary=" + node.Containerds(t)["current"]
	t.Run("from 1.36", func(t *testing.T) {
		dir := writeFiles(t, map[string]string{"k0s/containerd.toml": "# k0s_managed=true\nimports = ['DIR/k0s/containerd.d/*.toml']\n" + rancherBase})
		report := installOffline(t, dir, containerd, "--containerd-config="+dir+"/k0s/containerd.toml")
		assertHandlerIn(t, dir+"/k0s/containerd.toml")
		assert.Contains(t, strings.Join(report.ToDo, ""), "--kubelet-extra-args")
	})
	t.Run("before", func(t *testing.T) {
		dir := writeFiles(t, map[string]string{
			"k0s/containerd.toml":     "# k0s_managed=true\nversion = 2\nimports = ['DIR/run/containerd-cri.toml']\n",
			"run/containerd-cri.toml": "version = 2\n" + handlerTable(v2, "runc", "runc"),
		})
		installOffline(t, dir, containerd, "--containerd-config="+dir+"/k0s/containerd.toml")
		dropIn, isOfVersion2 := strings.CutPrefix(read(t, dir+"/k0s/containerd.d/gpuguard.toml"), "version = 2")
		require.True(t, isOfVersion2)
		replaceFile(t, dir+"/run/containerd-cri.toml", read(t, dir+"/run/containerd-cri.toml")+dropIn)
		assertHandlerIn(t, dir+"/k0s/containerd.toml")
	})
}

func TestMicroK8sLayout(t *testing.T) {
	withPackage(t)
	pattern := "version = 2\n[" + v2 + ".containerd]\ndefault_runtime_name = \"${RUNTIME}\"\n" + handlerTable(v2, "runc", "runc")
	render := strings.NewReplacer("${RUNTIME}", "runc").Replace
	dir := writeFiles(t, map[string]string{
		"microk8s/args/containerd-template.toml": pattern, "microk8s/args/containerd.toml": render(pattern),
		"microk8s/args/kubelet": "--kubeconfig=${SNAP_DATA}/credentials/kubelet.config\n",
	})
	args := dir + "/microk8s/args/"
	installOffline(t, dir, "--containerd-binary="+node.Containerds(t)["current"], "--containerd-config="+args+"containerd.toml")
	replaceFile(t, args+"containerd.toml", render(read(t, args+"containerd-template.toml")))
	assertHandlerIn(t, args+"containerd.toml")
	assert.Contains(t, read(t, args+"kubelet"), "\n--image-service-endpoint=unix:///run/gpuguard/gate.sock\n")
}

func TestEKSGetsANodeConfig(t *testing.T) {
	withPackage(t)
	require.NoError(t, os.Symlink("/bin/true", "/usr/bin/nodeadm"))
	later(t, node.Run, "rm", "/usr/bin/nodeadm")
	var nodeConfig struct {
		Kind string
		Spec struct {
			Containerd struct{ Config string }
			Kubelet    struct{ Config map[string]string }
		}
	}
	require.NoError(t, yaml.Unmarshal([]byte(node.Must(t, gpuguard, "install", "--print")), &nodeConfig))
	assert.Equal(t, "NodeConfig", nodeConfig.Kind)
	assert.Equal(t, map[string]string{"imageServiceEndpoint": "unix:///run/gpuguard/gate.sock"}, nodeConfig.Spec.Kubelet.Config)
	assertHandlerIn(t, writeFiles(t, map[string]string{"config.toml": rancherBase + nodeConfig.Spec.Containerd.Config})+"/config.toml")

	report := installOffline(t, "/etc/containerd")
	assert.Equal(t, node.BareContainerdConfig(), read(t, node.ContainerdConfigFile), "nodeadm would overwrite it")
	assert.Contains(t, strings.Join(report.ToDo, ""), "--print")
	assert.Equal(t, "enabled\n", node.Must(t, systemctl, "is-enabled", "gpuguard-gate.socket"))
}
