package admission

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/containerd/platforms"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuguard/gpuguard/integration/gatetest"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/integration/registry"
	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/storage/api"
)

const contentStore = "/var/lib/containerd/io.containerd.content.v1.content"

func TestEstimateCommandWorksWithAndWithoutTheGate(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	g.LeaveSpaceForPulls(t, gatetest.SpaceForOneImage)
	g.Push(t, "app")
	output := node.Must(t, node.Run, "gpuguard", "estimate", node.Image("app"))
	t.Log(output)
	assert.Regexp(t, `(?s)on the node\n\w{12} +50(\.\d+)? MB +50(\.\d+)? MB +\d+ +trailer\n.*needs 100(\.\d)? MB.*It fits\.`, output)
	assert.Equal(t, api.NotNow, g.Estimate(t, "app", "--request", "50MB").Verdict)
	assert.Equal(t, api.Never, g.Estimate(t, "app", "--request", "1Gi").Verdict)
	_, err := node.Run(t.Context(), "gpuguard", "estimate", node.Image("missing"))
	require.ErrorContains(t, err, "not found")

	require.NoError(t, g.Pull(t.Context(), "app"))
	require.NoError(t, g.RemoveImages(t.Context()))
	g.Gate.Stop(syscall.SIGTERM)
	t.Cleanup(func() { require.NoError(t, g.Gate.Start(context.WithoutCancel(t.Context()))) })
	estimate := g.Estimate(t, "app")
	assert.Equal(t, "measured", estimate.Layers[1].Basis, "the command reads the pull history when the gate is stopped")
	assert.Contains(t, node.Must(t, node.Run, "gpuguard", "status"), "The gate is not running")
}

func TestGateAddsNoManifestRequestsToAPull(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	layer := g.Push(t, "scratch")
	image := ocispec.Image{Platform: platforms.DefaultSpec()}
	manifest, err := g.Registry.PushManifest("multi", "own", registry.Docker, image, layer)
	require.NoError(t, err)
	require.NoError(t, g.Registry.PushIndex("multi", registry.Docker, manifest))

	getsBefore := g.Registry.ManifestGets()
	g.LeaveSpaceForPulls(t, 10*mb)
	for range 3 {
		require.ErrorContains(t, g.Pull(t.Context(), "multi"), gatetest.Refused)
	}
	require.NoError(t, g.RemoveBallast())
	require.NoError(t, g.Pull(t.Context(), "multi"))
	assert.Equal(t, 2, g.Registry.ManifestGets()-getsBefore, "the index and the manifest are each fetched once")
}

func TestEstimateUsesThePullsCredentialsAndDoesNotStoreThem(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	g.LeaveSpaceForPulls(t, 40*mb)
	g.Push(t, "private")
	g.Registry.Intercept(func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			user, password, _ := r.BasicAuth()
			if user != "robot" || password != "open-sesame" {
				w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
				w.WriteHeader(http.StatusUnauthorized)
				return
			}
			next.ServeHTTP(w, r)
		})
	})

	request := &cri.PullImageRequest{
		Image: &cri.ImageSpec{Image: node.Image("private")},
		Auth:  &cri.AuthConfig{Username: "robot", Password: "open-sesame"},
	}
	_, err := g.Client.PullImage(t.Context(), request)
	require.ErrorContains(t, err, "needed 100")
	require.ErrorContains(t, g.Pull(t.Context(), "private"), "authorization failed",
		"a pull without credentials gets containerd's error, even if the gate has cached data about the image")

	command := exec.CommandContext(t.Context(), "gpuguard", "estimate", "--username", "robot", node.Image("private"))
	command.Stdin = strings.NewReader("open-sesame\r\n")
	output, err := command.CombinedOutput()
	require.NoError(t, err, "%s", output)
	assert.Contains(t, string(output), "It does not fit now")

	require.NoError(t, g.Gate.Restart(t.Context()))
	assert.NotContains(t, g.Gate.Log(), "open-sesame")
	const base64Credentials = "cm9ib3Q6b3Blbi1zZXNhbWU" // robot:open-sesame
	found, err := node.Run(t.Context(),
		"grep", "-rlD", "skip", "-e", "open-sesame", "-e", base64Credentials, paths.State, paths.Run)
	require.ErrorContains(t, err, "exit status 1", "grep found %s", found)
}

func TestEstimateUsesContainerdsHTTPProxy(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	g.LeaveSpaceForPulls(t, 40*mb)
	g.Push(t, "far")
	// The host far.test does not resolve, so it can only be reached through the proxy. The test registry acts as that
	// proxy: it answers proxy requests with its own images.
	require.NoError(t, node.WriteFile("/etc/containerd/certs.d/far.test/hosts.toml", `server = "http://far.test"`))
	t.Cleanup(func() { require.NoError(t, g.Containerd.Restart(context.WithoutCancel(t.Context()))) })
	require.NoError(t, g.Containerd.Restart(t.Context(), "HTTP_PROXY=http://"+g.Registry.Host()))
	g.AwaitContainerd(t)
	_, err := g.Client.PullImage(t.Context(), &cri.PullImageRequest{Image: &cri.ImageSpec{Image: "far.test/far"}})
	require.ErrorContains(t, err, gatetest.Refused)
}

func TestEstimateIsAccurateForManySmallFiles(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	files := make([]registry.File, 20_000)
	for i := range files {
		files[i] = registry.RandomFile(fmt.Sprint("sample-", i), 500)
	}
	layer, err := registry.NewLayer(ocispec.MediaTypeImageLayerGzip, files...)
	require.NoError(t, err)
	require.NoError(t, g.PushImage("samples", layer))
	need := g.Estimate(t, "samples").Need

	before, err := g.Disk()
	require.NoError(t, err)
	node.Configure(t, fmt.Sprintf("[reserve]\nfloor_inodes = %d", before.InodesFree-10_000))
	require.ErrorContains(t, g.Pull(t.Context(), "samples"), "inodes (reserve.floor_inodes")
	node.Configure(t, "")
	require.NoError(t, g.Pull(t.Context(), "samples"))
	after, err := g.Disk()
	require.NoError(t, err)
	assert.InEpsilon(t, before.Available-after.Available, need.Bytes, 0.05)
	assert.InEpsilon(t, before.InodesFree-after.InodesFree, need.Inodes, 0.05)
}

func TestGateChecksBlobAndSnapshotFilesystemsSeparately(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	tempDir := t.TempDir()
	const moveToTmpfs = `mount -t tmpfs -o size=80m tmpfs "$1" && cp -a "$2/." "$1" && mount --bind "$1" "$2" && umount "$1"`
	node.Must(t, node.Run, "sh", "-c", moveToTmpfs, "sh", tempDir, contentStore)
	t.Cleanup(func() {
		require.NoError(t, g.RemoveImages(context.WithoutCancel(t.Context())))
		// Copy the blobs back to the disk: containerd's metadata refers to manifests that were stored during the test.
		blobs := os.DirFS(contentStore)
		require.NoError(t, os.CopyFS(tempDir, blobs))
		require.NoError(t, syscall.Unmount(contentStore, syscall.MNT_DETACH))
		_, err := node.Run(context.WithoutCancel(t.Context()), "cp", "-a", tempDir+"/.", contentStore)
		require.NoError(t, err)
	})
	require.Len(t, g.Status(t).Filesystems, 2)
	g.Push(t, "first")
	g.Push(t, "second")

	g.LeaveSpaceForPulls(t, 30*mb)
	require.ErrorContains(t, g.Pull(t.Context(), "first"), "freed on /var/lib/containerd/io.containerd.snapshotter")
	g.LeaveSpaceForPulls(t, 70*mb)
	require.NoError(t, g.Pull(t.Context(), "first"), "the blob is not counted against the snapshot filesystem")
	require.NoError(t, g.RemoveBallast())
	require.ErrorContains(t, g.Pull(t.Context(), "second"), "freed on "+contentStore)
}
