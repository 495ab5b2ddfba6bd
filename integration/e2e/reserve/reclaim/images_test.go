package reclaim

import (
	"fmt"
	"testing"
	"time"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuguard/gpuguard/integration/gatetest"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/integration/registry"
	"github.com/gpuguard/gpuguard/storage/api"
)

// The default margin of this small disk is what it writes in a few milliseconds.
const noneIsRecent = "[reserve]\nkeep_recent = 0\nmargin = '8%'\n"

// stock pulls images of 60 MB each, the first one first.
func stock(t *testing.T, g gatetest.Gate, names ...string) []string {
	t.Helper()
	for _, name := range names {
		g.PushSized(t, name, 30*mb)
		require.NoError(t, g.Pull(t.Context(), name))
	}
	return names
}

func TestTheLeastRecentlyUsedImagesMakeRoom(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	node.Configure(t, noneIsRecent)
	old := stock(t, g, "asked-again", "oldest", "older", "newest")
	_, err := g.Client.ImageStatus(t.Context(), &cri.ImageStatusRequest{Image: &cri.ImageSpec{Image: node.Image("asked-again")}})
	require.NoError(t, err)
	require.NoError(t, g.Gate.Restart(t.Context()))
	g.PushSized(t, "new", 100*mb)
	g.LeaveSpaceForPulls(t, 110*mb)
	g.RequireAboveThreshold(t)

	assert.Equal(t, api.FitsAfterRemoval, g.Estimate(t, "new").Verdict)
	require.NoError(t, g.Pull(t.Context(), "new"))
	assert.Equal(t, []string{"asked-again", "newest"}, g.Has(t, old...))
}

func TestADiskWithNoRoomAtAllIsClearedAsBytesArrive(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	node.Configure(t, noneIsRecent)
	old := stock(t, g, "a", "b", "c", "d", "e")
	g.PushSized(t, "new", 100*mb)
	g.LeaveSpaceForPulls(t, -5*mb)
	g.RequireAboveThreshold(t)
	require.NoError(t, g.Pull(t.Context(), "new"))
	assert.Equal(t, []string{"e"}, g.Has(t, old...))
}

func TestAPullThatOutrunsTheRemovalIsStartedAgain(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	node.Configure(t, "[reserve]\nkeep_recent = 0\nmargin = '2%'")
	// The first image to go takes long and frees next to nothing, and zeros come fast.
	files := make([]registry.File, 40_000)
	for i := range files {
		files[i] = registry.File{Name: fmt.Sprint(i)}
	}
	for name, files := range map[string][]registry.File{"old": files, "new": {{Name: "zeros", Data: make([]byte, 120*mb)}}} {
		layer, err := registry.NewLayer(ocispec.MediaTypeImageLayerGzip, files...)
		require.NoError(t, err)
		require.NoError(t, g.PushImage(name, layer))
	}
	require.NoError(t, g.Pull(t.Context(), "old"))
	stock(t, g, "a", "b", "c")
	g.LeaveSpaceForPulls(t, 2*mb)
	before := len(g.Gate.Log())
	require.NoError(t, g.Pull(t.Context(), "new"))
	assert.Contains(t, g.Gate.Log()[before:], "starting it again")
}

func TestARestartedPullWaitsForRoomThatComesBackLate(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	node.Configure(t, noneIsRecent)
	stock(t, g, "a", "b")
	stall := g.Stall(g.PushSized(t, "new", 100*mb))
	g.LeaveSpaceForPulls(t, 100*mb)
	pull := g.Begin(t, "new")
	stall.AwaitHalf(t)

	room := g.Status(t).Filesystems[0].Bytes
	g.LeaveSpaceForPulls(t, 10*mb-room.Margin)
	stall.AwaitDrop(t)
	time.Sleep(time.Second)
	require.NoError(t, g.RemoveBallast())
	stall.Resume()
	require.NoError(t, pull.Wait())
}

func TestNothingIsRemovedInVain(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	node.Configure(t, noneIsRecent)
	old := stock(t, g, "a", "b")
	g.PushSized(t, "large", 110*mb)
	// It really takes 70% of the room.
	small := g.PushSized(t, "small", 17*mb)
	require.NoError(t, g.PushImage("overstated", small.Stating(110*mb)))
	require.NoError(t, g.PushImage("monstrous", small.Stating(2000*mb)))
	missing := g.PushSized(t, "absent", 1000)
	missing.Size = 70 * mb
	require.NoError(t, g.PushImage("hollow", missing))
	g.LeaveSpaceForPulls(t, 50*mb)

	require.ErrorContains(t, g.Pull(t.Context(), "large"), "removing unused images would free only 120")
	require.ErrorContains(t, g.Pull(t.Context(), "monstrous"), "it can never fit on this node")
	require.Error(t, g.Pull(t.Context(), "hollow"))
	assert.Equal(t, api.FitsAfterRemoval, g.Estimate(t, "overstated").Verdict)
	require.NoError(t, g.Pull(t.Context(), "overstated"))
	assert.Equal(t, old, g.Has(t, old...))
}

func TestASecondPullOfAnOverstatedImageRemovesNothingEither(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	node.Configure(t, noneIsRecent)
	old := stock(t, g, "a", "b")
	small := g.PushSized(t, "small", 3*mb)
	// The first layer really takes three fifths of the room.
	require.NoError(t, g.PushImage("overstated", g.PushSized(t, "scratch", 15*mb), small.Stating(90*mb)))
	g.LeaveSpaceForPulls(t, 50*mb)
	stall := g.Stall(small)
	first := g.Begin(t, "overstated")
	stall.AwaitHalf(t)
	second := g.Begin(t, "overstated")
	g.AwaitStatus(t, "both pulls to have been surveyed", func(s api.Status) bool { return len(s.Pulls) == 2 && s.Pulls[1].IdleSeconds >= 2 })
	stall.Resume()
	require.NoError(t, first.Wait())
	require.NoError(t, second.Wait())
	assert.Equal(t, old, g.Has(t, old...))
}

func TestImagesThatAreNeverRemoved(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	spared := stock(t, g, "pinned", "running", "ended", "kept")
	ended := gatetest.Pod("ended", "ended", 0, "true")
	g.DeleteLater(t, ended)
	require.NoError(t, g.Create(t.Context(), ended))
	require.NoError(t, g.WaitEnded(t.Context(), ended))
	node.Must(t, node.Run, "ctr", "-n", "k8s.io", "images", "label", node.Image("pinned"), "io.cri-containerd.pinned=pinned")
	g.RunPods(t, gatetest.Pod("running", "running", 0))
	all := append(spared, stock(t, g, "unused")...)
	g.PushSized(t, "small", 30*mb)
	g.PushSized(t, "large", 60*mb)
	node.Configure(t, "[reserve]\nmargin = '8%'")
	g.LeaveSpaceForPulls(t, 30*mb)

	require.ErrorContains(t, g.Pull(t.Context(), "small"), gatetest.Refused, "all were asked for a moment ago")
	const settings = noneIsRecent + "keep_images = ['registry.test/kep*']\n"
	node.Configure(t, settings+"remove_images = false")
	require.ErrorContains(t, g.Pull(t.Context(), "small"), gatetest.Refused)
	node.Configure(t, settings)
	require.ErrorContains(t, g.Pull(t.Context(), "large"), "would free only 60")
	assert.Equal(t, all, g.Has(t, all...))
	require.NoError(t, g.Pull(t.Context(), "small"))
	assert.Equal(t, spared, g.Has(t, all...))
}

func TestAuditRemovesNothing(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	old := stock(t, g, "a")
	g.PushSized(t, "new", 30*mb)
	// Above kubelet's own threshold, which must not act either.
	node.Configure(t, noneIsRecent+"mode = 'audit'\nfloor = '50%'")
	g.LeaveSpaceForPulls(t, 30*mb)
	require.NoError(t, g.Pull(t.Context(), "new"))
	assert.Equal(t, old, g.Has(t, old...))
	assert.Contains(t, g.Gate.Log(), fmt.Sprintf(`audit: would remove unused images to make room for \"%s\"`, node.Image("new")))
}

// EKS has containerd discard blobs, which also takes its pulls off the transfer service.
func TestWithDiscardedLayers(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	g.ReconfigureImages(t, "discard_unpacked_layers = true")
	g.AwaitContainerd(t)
	node.Configure(t, noneIsRecent)
	old := stock(t, g, "a", "b", "c")
	g.AwaitStatus(t, "the blobs to be discarded", func(s api.Status) bool {
		return s.Filesystems[0].Bytes.Capacity-s.Filesystems[0].Bytes.Free < 125*mb
	})
	g.PushSized(t, "large", 110*mb)
	g.PushSized(t, "new", 70*mb)
	g.LeaveSpaceForPulls(t, 100*mb)
	g.RequireAboveThreshold(t)
	require.ErrorContains(t, g.Pull(t.Context(), "large"), "would free only 90", "blobs count at the peak, and not in what removal frees")
	before := g.Registry.ManifestGets()
	require.NoError(t, g.Pull(t.Context(), "new"))
	// Whether the second goes depends on how soon the blob is discarded.
	assert.Equal(t, []string{"c"}, g.Has(t, old[0], old[2]))
	assert.Equal(t, 1, g.Registry.ManifestGets()-before)
}
