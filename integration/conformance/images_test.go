//go:build slow

package conformance

import (
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"testing"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/integration/registry"
)

// serverScript replaces nginx and httpd with busybox's web server. Its second argument is the port.
const serverScript = `#!/bin/sh
trap 'exit 0' TERM
echo $$ >/var/run/nginx.pid
echo "httpd is up"
busybox httpd -f -p "$2" -h /www &
wait
`

const passwdFile = `root:x:0:0::/:/bin/sh
www-data:x:33:33::/:
default-user:x:1000:1000::/:
nobody:x:65534:65534::/:
`

const groupFile = `root:x:0:
www-data:x:33:
default-user:x:1000:
group-defined-in-image:x:50000:default-user
nogroup:x:65534:
`

// webServer returns the config of an image that runs serverScript under the given program name. The command
// line contains "master process", because the specs look for that text in the command line of the real server.
func webServer(name string, port int) ocispec.ImageConfig {
	return ocispec.ImageConfig{Cmd: []string{"/bin/server/" + name, "master process", fmt.Sprint(port)}}
}

// labelled returns the config of an image with one label. Images with different labels have different IDs.
func labelled(value string) ocispec.ImageConfig {
	return ocispec.ImageConfig{Labels: map[string]string{"mark": value}}
}

// newCritestLayer builds a layer with the programs and files that the specs expect in their images.
func newCritestLayer(t *testing.T) registry.Layer {
	t.Helper()
	workloadPath, err := exec.LookPath("workload")
	require.NoError(t, err)
	workload, err := os.ReadFile(workloadPath)
	require.NoError(t, err)

	// Debian's busybox has neither ipcs nor pgrep.
	files, err := node.ProgramFiles("/usr/bin/ipcs")
	require.NoError(t, err)
	files = append(files,
		registry.File{Name: "bin/pgrep", Data: []byte("#!/bin/sh\nexec busybox pidof \"$1\"\n")},
		registry.File{Name: "etc/passwd", Data: []byte(passwdFile)},
		registry.File{Name: "etc/group", Data: []byte(groupFile)},
		registry.File{Name: "www/index.html", Data: []byte("a stand-in")},
		registry.File{Name: "bin/server/nginx", Data: []byte(serverScript)},
		registry.File{Name: "bin/server/httpd", Data: []byte(serverScript)},
		registry.File{Name: "bin/setuid", Data: workload, SetUID: true},
	)
	layer, err := registry.NewLayer(ocispec.MediaTypeImageLayerGzip, files...)
	require.NoError(t, err)
	return layer
}

// pushSubstituteImages pushes locally built images under the names that critest pulls. It also configures
// containerd to use the node's own registry in place of every other registry.
func pushSubstituteImages(t *testing.T, n *node.Node) {
	t.Helper()
	hostsConfig := fmt.Sprintf("server = %q\n", "http://"+n.Registry.Host())
	require.NoError(t, node.WriteFile("/etc/containerd/certs.d/_default/hosts.toml", hostsConfig))
	layer := newCritestLayer(t)

	const (
		e2e   = "e2e-test-images/"
		tools = "k8s-staging-cri-tools/"
	)
	images := map[string]ocispec.ImageConfig{
		e2e + "busybox:1.29-2":                                {Cmd: []string{"sh"}},
		e2e + "nginx:1.14-2":                                  webServer("nginx", 80),
		e2e + "httpd:2.4.39-4":                                webServer("httpd", 80),
		e2e + "nonewprivs:1.3":                                {Cmd: []string{"setuid", "euid"}},
		tools + "hostnet-nginx-" + runtime.GOARCH + ":latest": webServer("nginx", 12003),
		tools + "test-image-user-uid:latest":                  {User: "1002"},
		tools + "test-image-user-username:latest":             {User: "www-data"},
		tools + "test-image-user-uid-group:latest":            {User: "1003:1004"},
		tools + "test-image-user-username-group:latest":       {User: "www-data:www-data"},
		tools + "test-image-predefined-group:latest":          {User: "1000"},
		tools + "test-image-latest:latest":                    labelled("latest"),
		tools + "test-image-tag:test":                         labelled("test"),
		tools + "test-image-tag:all":                          labelled("all"),
		tools + "test-image-1:latest":                         labelled("1"),
		tools + "test-image-2:latest":                         labelled("2"),
		tools + "test-image-3:latest":                         labelled("3"),
		tools + "test-image-tags:1":                           labelled("tags"),
		tools + "test-image-tags:2":                           labelled("tags"),
		tools + "test-image-tags:3":                           labelled("tags"),
	}
	for reference, config := range images {
		name, tag, _ := strings.Cut(reference, ":")
		config.Env = []string{"PATH=/bin"}
		require.NoError(t, n.PushImageAs(name, tag, config, layer))
	}
}
