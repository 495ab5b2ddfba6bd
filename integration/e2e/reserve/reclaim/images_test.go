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

// removeRecentConfig lets the gate remove images however recently they were used. It also widens the margin, because
// the test node's disk is so small that a pull fills the default margin in a few milliseconds.
const removeRecentConfig = "[reserve]\nkeep_recent = 0\nmargin = '8%'\n"

// pullImages pushes and pulls the named images in order, and returns their names. Each image uses 60 MB on the node:
// 30 MB for the blob and 30 MB for the snapshot.
func pullImages(t *testing.T, g gatetest.Gate, names ...string) []string {
	t.Helper()
	for _, name := range names {
		g.PushSized(t, name, 30*mb)
		require.NoError(t, g.Pull(t.Context(), name))
	}
	return names
}

func TestGateRemovesTheLeastRecentlyUsedImagesFirst(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	node.Configure(t, removeRecentConfig)
	oldImages := pullImages(t, g, "asked-again", "oldest", "older", "newest")
	// An ImageStatus call counts as a use of the image, and the gate remembers that use after a restart.
	request := &cri.ImageStatusRequest{Image: &cri.ImageSpec{Image: node.Image("asked-again")}}
	_, err := g.Client.ImageStatus(t.Context(), request)
	require.NoError(t, err)
	require.NoError(t, g.Gate.Restart(t.Context()))
	g.PushSized(t, "new", 100*mb)
	g.LeaveSpaceForPulls(t, 110*mb)
	g.RequireAboveThreshold(t)

	assert.Equal(t, api.FitsAfterRemoval, g.Estimate(t, "new").Verdict)
	require.NoError(t, g.Pull(t.Context(), "new"))
	assert.Equal(t, []string{"asked-again", "newest"}, g.PresentImages(t, oldImages...))
}

func TestGateRemovesImagesDuringAPullThatStartsInsideTheMargin(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	node.Configure(t, removeRecentConfig)
	oldImages := pullImages(t, g, "a", "b", "c", "d", "e")
	g.PushSized(t, "new", 100*mb)
	g.LeaveSpaceForPulls(t, -5*mb)
	g.RequireAboveThreshold(t)
	require.NoError(t, g.Pull(t.Context(), "new"))
	assert.Equal(t, []string{"e"}, g.PresentImages(t, oldImages...))
}

func TestGateRestartsAPullThatWritesFasterThanImagesAreRemoved(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	node.Configure(t, "[reserve]\nkeep_recent = 0\nmargin = '2%'")
	// The gate removes the image "old" first. It has many empty files, so removing it is slow and frees almost no space.
	// The image "new" contains only zeros, so it unpacks very fast.
	emptyFiles := make([]registry.File, 40_000)
	for i := range emptyFiles {
		emptyFiles[i] = registry.File{Name: fmt.Sprint(i)}
	}
	filesByImage := map[string][]registry.File{
		"old": emptyFiles,
		"new": {{Name: "zeros", Data: make([]byte, 120*mb)}},
	}
	for name, files := range filesByImage {
		layer, err := registry.NewLayer(ocispec.MediaTypeImageLayerGzip, files...)
		require.NoError(t, err)
		require.NoError(t, g.PushImage(name, layer))
	}
	require.NoError(t, g.Pull(t.Context(), "old"))
	pullImages(t, g, "a", "b", "c")
	g.LeaveSpaceForPulls(t, 2*mb)

	logStart := len(g.Gate.Log())
	require.NoError(t, g.Pull(t.Context(), "new"))
	assert.Contains(t, g.Gate.Log()[logStart:], "starting it again")
}

func TestRestartedPullWaitsForSpaceThatIsFreedLate(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	node.Configure(t, removeRecentConfig)
	pullImages(t, g, "a", "b")
	stall := g.Stall(g.PushSized(t, "new", 100*mb))
	g.LeaveSpaceForPulls(t, 100*mb)
	pull := g.StartPull(t, "new")
	stall.AwaitHalf(t)

	// Fill the disk to 10 MB above the eviction threshold, so that the gate stops the pull. Free the space a second later.
	margin := g.Status(t).Filesystems[0].Bytes.Margin
	g.LeaveSpaceForPulls(t, 10*mb-margin)
	stall.AwaitDrop(t)
	time.Sleep(time.Second)
	require.NoError(t, g.RemoveBallast())
	stall.Resume()
	require.NoError(t, pull.Wait())
}

func TestGateRemovesNoImagesUnlessRemovalIsNeededAndSufficient(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	node.Configure(t, removeRecentConfig)
	oldImages := pullImages(t, g, "a", "b")
	g.PushSized(t, "large", 110*mb)
	// Whatever size its annotation states, this layer really uses 70% of the space that is available for pulls.
	small := g.PushSized(t, "small", 17*mb)
	require.NoError(t, g.PushImage("overstated", small.WithDeclaredSize(110*mb)))
	require.NoError(t, g.PushImage("monstrous", small.WithDeclaredSize(2000*mb)))
	// The manifest lists this layer with a wrong size, so its download fails.
	truncated := g.PushSized(t, "absent", 1000)
	truncated.Size = 70 * mb
	require.NoError(t, g.PushImage("hollow", truncated))
	g.LeaveSpaceForPulls(t, 50*mb)

	require.ErrorContains(t, g.Pull(t.Context(), "large"), "removing unused images would free only 120")
	require.ErrorContains(t, g.Pull(t.Context(), "monstrous"), "it can never fit on this node")
	require.Error(t, g.Pull(t.Context(), "hollow"))
	assert.Equal(t, api.FitsAfterRemoval, g.Estimate(t, "overstated").Verdict)
	require.NoError(t, g.Pull(t.Context(), "overstated"))
	assert.Equal(t, oldImages, g.PresentImages(t, oldImages...))
}

func TestGateRemovesNoImagesForTwoPullsOfAnOverestimatedImage(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	node.Configure(t, removeRecentConfig)
	oldImages := pullImages(t, g, "a", "b")
	small := g.PushSized(t, "small", 3*mb)
	// The first layer really uses 60% of the space that is available for pulls.
	require.NoError(t, g.PushImage("overstated", g.PushSized(t, "scratch", 15*mb), small.WithDeclaredSize(90*mb)))
	g.LeaveSpaceForPulls(t, 50*mb)
	stall := g.Stall(small)
	first := g.StartPull(t, "overstated")
	stall.AwaitHalf(t)
	second := g.StartPull(t, "overstated")
	g.AwaitStatus(t, "the gate to measure the progress of both pulls", func(s api.Status) bool {
		return len(s.Pulls) == 2 && s.Pulls[1].IdleSeconds >= 2
	})
	stall.Resume()
	require.NoError(t, first.Wait())
	require.NoError(t, second.Wait())
	assert.Equal(t, oldImages, g.PresentImages(t, oldImages...))
}

func TestGateNeverRemovesProtectedImages(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	protected := pullImages(t, g, "pinned", "running", "ended", "kept")
	ended := gatetest.Pod("ended", "ended", 0, "true")
	g.DeleteLater(t, ended)
	require.NoError(t, g.Create(t.Context(), ended))
	require.NoError(t, g.WaitEnded(t.Context(), ended))
	node.Must(t, node.Run, "ctr", "-n", "k8s.io", "images", "label", node.Image("pinned"), "io.cri-containerd.pinned=pinned")
	g.RunPods(t, gatetest.Pod("running", "running", 0))
	all := append(protected, pullImages(t, g, "unused")...)
	g.PushSized(t, "small", 45*mb)
	g.PushSized(t, "large", 60*mb)
	node.Configure(t, "[reserve]\nmargin = '8%'")
	g.LeaveSpaceForPulls(t, 45*mb)

	require.ErrorContains(t, g.Pull(t.Context(), "small"), gatetest.Refused, "all images were used recently")

	const config = removeRecentConfig + "keep_images = ['registry.test/kep*']\n"
	node.Configure(t, config+"remove_images = false")
	require.ErrorContains(t, g.Pull(t.Context(), "small"), gatetest.Refused)
	node.Configure(t, config)
	require.ErrorContains(t, g.Pull(t.Context(), "large"), "would free only 60")
	assert.Equal(t, all, g.PresentImages(t, all...))
	require.NoError(t, g.Pull(t.Context(), "small"))
	assert.Equal(t, protected, g.PresentImages(t, all...))
}

func TestAuditModeRemovesNoImages(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	oldImages := pullImages(t, g, "a")
	g.PushSized(t, "new", 45*mb)
	// Use a threshold far above kubelet's, so that kubelet does not remove images either.
	node.Configure(t, removeRecentConfig+"mode = 'audit'\nfloor = '50%'")
	g.LeaveSpaceForPulls(t, 45*mb)
	require.NoError(t, g.Pull(t.Context(), "new"))
	assert.Equal(t, oldImages, g.PresentImages(t, oldImages...))
	wantLog := fmt.Sprintf(`audit: would remove unused images to make room for \"%s\"`, node.Image("new"))
	assert.Contains(t, g.Gate.Log(), wantLog)
}

// EKS configures containerd to discard each blob after unpacking it. With that setting, containerd also pulls without
// its transfer service.
func TestGateRemovesImagesWhenContainerdDiscardsUnpackedLayers(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	g.ReconfigureCRIImages(t, "discard_unpacked_layers = true")
	g.AwaitContainerd(t)
	node.Configure(t, removeRecentConfig)
	oldImages := pullImages(t, g, "a", "b", "c")
	g.AwaitStatus(t, "the blobs to be discarded", func(s api.Status) bool {
		return s.Filesystems[0].Bytes.Capacity-s.Filesystems[0].Bytes.Free < 125*mb
	})
	g.PushSized(t, "large", 110*mb)
	g.PushSized(t, "new", 70*mb)
	g.LeaveSpaceForPulls(t, 100*mb)
	g.RequireAboveThreshold(t)
	require.ErrorContains(t, g.Pull(t.Context(), "large"), "would free only 90",
		"blobs count towards the peak usage of a pull, but not towards the space that removing an image frees")

	getsBefore := g.Registry.ManifestGets()
	require.NoError(t, g.Pull(t.Context(), "new"))
	// Image "b" is not checked: whether the gate removes it depends on how soon containerd discards the new blob.
	assert.Equal(t, []string{"c"}, g.PresentImages(t, oldImages[0], oldImages[2]))
	assert.Equal(t, 1, g.Registry.ManifestGets()-getsBefore)
}
