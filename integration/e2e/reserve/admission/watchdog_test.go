package admission

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuguard/gpuguard/integration/gatetest"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/integration/registry"
	"github.com/gpuguard/gpuguard/storage/api"
)

// wideMarginConfig gives the watchdog time to cancel a pull. The test node's disk is so small that a pull fills the
// default margin in a few milliseconds.
const wideMarginConfig = "[reserve]\nmargin = '8%'"

// pushBomb pushes a decompression bomb: a layer of zeros whose annotation states an unpacked size of 1 MB. The layer
// really unpacks to size bytes, as fast as the disk can write.
func pushBomb(t *testing.T, g gatetest.Gate, name string, size int64) registry.Layer {
	t.Helper()
	zeros := registry.File{Name: "zeros", Data: make([]byte, size)}
	layer, err := registry.NewLayer(ocispec.MediaTypeImageLayerZstd, registry.RandomFile("seed", 100), zeros)
	require.NoError(t, err)
	require.NoError(t, g.PushImage(name, layer.WithDeclaredSize(mb)))
	return layer
}

// awaitFreeSpace waits until more than the given number of bytes is available for new pulls.
func awaitFreeSpace(t *testing.T, g gatetest.Gate, bytes int64) {
	t.Helper()
	g.AwaitStatus(t, "the cancelled pull's space to be freed", func(s api.Status) bool {
		return s.Filesystems[0].Bytes.AvailableForPulls() > bytes
	})
}

func TestWatchdogCancelsAnUnderestimatedPullAndTheRetryIsRefused(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	node.Configure(t, wideMarginConfig)
	layer := pushBomb(t, g, "bomb", 520*mb)
	g.LeaveSpaceForPulls(t, 350*mb)
	g.RequireAboveThreshold(t)
	err := g.Pull(t.Context(), "bomb")
	require.ErrorContains(t, err, "it is larger than estimated")
	t.Log(err)

	awaitFreeSpace(t, g, 340*mb)
	require.NoError(t, g.Gate.Restart(t.Context()))
	served := g.Registry.Served(layer)
	require.ErrorContains(t, g.Pull(t.Context(), "bomb"), gatetest.Refused,
		"the gate remembers how much the cancelled pull wrote, even after a restart")
	assert.Equal(t, served, g.Registry.Served(layer))

	require.NoError(t, g.RemoveBallast())
	require.NoError(t, g.Pull(t.Context(), "bomb"))
}

func TestWatchdogDoesNotAttributeAPodsWritesToThePull(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	node.Configure(t, wideMarginConfig)
	neighbour := gatetest.Pod("neighbour", "base", 0)
	g.RunPods(t, neighbour)
	stall := g.Stall(g.Push(t, "innocent"))
	g.LeaveSpaceForPulls(t, 125*mb)
	g.RequireAboveThreshold(t)
	pull := g.StartPull(t, "innocent")
	stall.AwaitHalf(t)
	node.Must(t, node.In(neighbour, "main"), "dd", "if=/dev/zero", "of=/tmp/scratch", "bs=1000000", "count=100")
	stall.Resume()
	err := pull.Wait()
	require.ErrorContains(t, err, "the disk is filling")
	assert.Regexp(t, `pod default/neighbour has written 100(\.\d+)? MB`, err.Error())

	node.Must(t, node.In(neighbour, "main"), "rm", "/tmp/scratch")
	awaitFreeSpace(t, g, 120*mb)
	assert.InDelta(t, 100*mb, g.Estimate(t, "innocent").Need.Bytes, mb)
	require.NoError(t, g.Pull(t.Context(), "innocent"))
}

func TestWatchdogCancelsOnlyThePullThatExceedsItsEstimate(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	stall := g.Stall(g.PushSized(t, "honest", 150*mb))
	pushBomb(t, g, "bomb", 450*mb)
	g.LeaveSpaceForPulls(t, 400*mb)
	g.RequireAboveThreshold(t)
	otherPull := g.StartPull(t, "honest")
	stall.AwaitHalf(t)
	require.ErrorContains(t, g.Pull(t.Context(), "bomb"), "takes the room of other pulls")
	awaitFreeSpace(t, g, 90*mb)
	stall.Resume()
	require.NoError(t, otherPull.Wait())
}

// pushImageOfUnknownSize pushes an image that containerd can pull, but whose size the gate cannot estimate: the
// image config exceeds the gate's size limit.
func pushImageOfUnknownSize(t *testing.T, g gatetest.Gate, name string) {
	t.Helper()
	config := ocispec.ImageConfig{Labels: map[string]string{"padding": strings.Repeat("x", 9*mb)}}
	require.NoError(t, g.Registry.Push(name, config, g.PushSized(t, "scratch", 150*mb)))
}

func TestWatchdogCancelsAPullOfUnknownSizeThatFillsTheDisk(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	node.Configure(t, wideMarginConfig)
	pushImageOfUnknownSize(t, g, "unknown")
	g.LeaveSpaceForPulls(t, 180*mb)
	g.RequireAboveThreshold(t)
	require.ErrorContains(t, g.Pull(t.Context(), "unknown"), "the disk is filling")
	assert.Contains(t, g.Gate.Log(), "over the limit of")
}

func TestWatchdogCancelsAnArtifactPullThatFillsTheDisk(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	node.Configure(t, wideMarginConfig)
	weights, err := registry.NewLayer("application/vnd.example.weights", registry.RandomFile("weights", 200*mb))
	require.NoError(t, err)
	require.NoError(t, g.PushImage("model", weights))
	g.LeaveSpaceForPulls(t, 50*mb)
	g.RequireAboveThreshold(t)
	require.ErrorContains(t, g.Pull(t.Context(), "model"), "the disk is filling")
}

func TestWatchdogCancelsAPullOfUnknownSizeThatUsesReservedSpace(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	pushImageOfUnknownSize(t, g, "unknown")
	stall := g.Stall(g.PushSized(t, "honest", 150*mb))
	g.LeaveSpaceForPulls(t, 360*mb)
	g.RequireAboveThreshold(t)
	otherPull := g.StartPull(t, "honest")
	stall.AwaitHalf(t)
	require.ErrorContains(t, g.Pull(t.Context(), "unknown"), "reserved for other pulls")
	awaitFreeSpace(t, g, 50*mb)
	stall.Resume()
	require.NoError(t, otherPull.Wait())
}

func TestWatchdogIgnoresAPullOfUnknownSizeThatWritesNothing(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	pushImageOfUnknownSize(t, g, "present")
	require.NoError(t, g.Pull(t.Context(), "present"))
	node.Configure(t, "[reserve]\nfloor = '90%'")

	// Simulate another writer: free space shrinks at every registry request, from the gate or from containerd.
	freeShare := 0.6
	g.Registry.Intercept(func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			freeShare -= 0.01
			assert.NoError(t, g.LeaveFree(freeShare))
			time.Sleep(100 * time.Millisecond)
			next.ServeHTTP(w, r)
		})
	})
	require.NoError(t, g.Pull(t.Context(), "present"))
}

func TestWatchdogCancelsAPullThatUsesTooManyInodes(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	files := []registry.File{registry.RandomFile("weights", 20*mb)}
	for i := range 30_000 {
		files = append(files, registry.File{Name: fmt.Sprint(i)})
	}
	layer, err := registry.NewLayer(ocispec.MediaTypeImageLayerGzip, files...)
	require.NoError(t, err)
	require.NoError(t, g.PushImage("empty-files", layer))
	node.Configure(t, "[reserve]\nfloor_inodes = 45000")
	assert.Regexp(t, `larger than estimated.* free 4[5-9]\d{3} inodes`, g.Pull(t.Context(), "empty-files"))
}

// setStallTimeout sets reserve.stall_timeout and restarts the gate. Without the restart, the gate would double the
// timeout for an image that stalled in an earlier test.
func setStallTimeout(t *testing.T, g gatetest.Gate, timeout string) {
	t.Helper()
	node.Configure(t, "[reserve]\nstall_timeout = '"+timeout+"'")
	require.NoError(t, g.Gate.Restart(t.Context()))
}

func TestWatchdogCancelsAStalledPullWhoseLayerAnotherPullNeeds(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	setStallTimeout(t, g, "3s")
	layer := g.Push(t, "stuck")
	require.NoError(t, g.PushImage("derived", layer, g.PushSized(t, "scratch", mb)))
	stall := g.Stall(layer)
	stuck := g.StartPull(t, "stuck")
	stall.AwaitHalf(t)
	derived := g.StartPull(t, "derived")
	require.ErrorContains(t, stuck.Wait(), "holding up other pulls")
	stall.Resume()
	require.NoError(t, derived.Wait())
}

func TestGateAdmitsAnIncompressibleLayerThatItCannotSample(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	g.Push(t, "weights")
	g.LeaveSpaceForPulls(t, 120*mb)
	g.RequireAboveThreshold(t)
	g.Registry.Intercept(func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if strings.HasPrefix(r.UserAgent(), "gpuguard/") {
				w.WriteHeader(http.StatusTooManyRequests)
				return
			}
			next.ServeHTTP(w, r)
		})
	})
	assert.Equal(t, api.MayFit, g.Estimate(t, "weights").Verdict)
	require.NoError(t, g.Pull(t.Context(), "weights"))
}

func TestWatchdogCancelsAStalledPullWhoseSpaceAnotherPullNeeds(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	setStallTimeout(t, g, "1s")
	stall := g.Stall(g.Push(t, "stuck"))
	g.Push(t, "next")
	g.LeaveSpaceForPulls(t, 110*mb)
	stuck := g.StartPull(t, "stuck")
	stall.AwaitHalf(t)
	g.AwaitStatus(t, "the stalled pull to stay active while it blocks no other pull", func(s api.Status) bool {
		return len(s.Pulls) == 1 && s.Pulls[0].IdleSeconds >= 3
	})

	// On a busy disk, containerd keeps a download's file open after deleting it, so the space is freed late. Simulate
	// that by holding the file open.
	downloads, err := filepath.Glob(contentStore + "/ingest/*/data")
	require.NoError(t, err)
	require.Len(t, downloads, 1)
	download, err := os.Open(downloads[0])
	require.NoError(t, err)
	defer download.Close()

	next := g.StartPull(t, "next")
	require.ErrorContains(t, stuck.Wait(), "holding up other pulls")
	time.Sleep(time.Second)
	require.NoError(t, download.Close())
	require.NoError(t, next.Wait())
}

func TestWatchdogCancelsAStalledPullThatBlocksKubeletsQueue(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	setStallTimeout(t, g, "2s")
	stall := g.Stall(g.Push(t, "stuck"))
	g.PushSized(t, "small", mb)
	stuck := gatetest.Pod("stuck", "stuck", 0)
	g.DeleteLater(t, stuck)
	require.NoError(t, g.Create(t.Context(), stuck))
	stall.AwaitHalf(t)
	g.RunPods(t, gatetest.Pod("queued", "small", 0))
	assert.Contains(t, node.Must(t, node.Run, "gpuguard", "why", "stuck"), "the pull of its image stalled")
}

func TestPullReportsProgressAndOutlivesItsPodUntilAnotherPullNeedsItsTurn(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	node.Configure(t, "[reserve]\nprogress_after = '1s'")
	stall := g.Stall(g.Push(t, "slow"))
	pod := gatetest.Pod("impatient", "slow", 0)
	require.NoError(t, g.Create(t.Context(), pod))
	stall.AwaitHalf(t)
	message, err := g.WaitEvent(t.Context(), pod, "downloaded 2")
	require.NoError(t, err)
	t.Log(message)
	assert.Equal(t, "impatient", g.Status(t).Pulls[0].Pod.Name)

	// The pod's replacement waits for the same image. The gate checks for a queued pod every 2 s.
	require.NoError(t, g.API.Pods(pod.Namespace).Delete(t.Context(), pod.Name, *metav1.NewDeleteOptions(0)))
	g.Submit(t, gatetest.Pod("replacement", "slow", 0))
	time.Sleep(8 * time.Second)
	require.Equal(t, "impatient", g.Status(t).Pulls[0].Pod.Name)

	g.PushSized(t, "other", mb)
	g.Submit(t, gatetest.Pod("queued", "other", 0))
	stall.AwaitDrop(t)
	stall.Resume()
}

func TestPullWhosePodIsGoneGivesItsRoomToAnotherPull(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	stall := g.Stall(g.Push(t, "abandoned"))
	g.Push(t, "wanted")
	g.LeaveSpaceForPulls(t, gatetest.SpaceForOneImage)
	pod := gatetest.Pod("deleted", "abandoned", 0)
	require.NoError(t, g.Create(t.Context(), pod))
	stall.AwaitHalf(t)
	require.ErrorContains(t, g.Pull(t.Context(), "wanted"), gatetest.Refused)

	require.NoError(t, g.API.Pods(pod.Namespace).Delete(t.Context(), pod.Name, *metav1.NewDeleteOptions(0)))
	require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "the other pull to be admitted", func() error {
		return g.Pull(t.Context(), "wanted")
	}))
	assert.Contains(t, node.Must(t, node.Run, "gpuguard", "why", pod.Name), "its pod is gone")
}
