package admission

import (
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/integration/gatetest"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/storage/api"
)

func TestConcurrentPullsShareTheFreeSpace(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	g.LeaveSpaceForPulls(t, gatetest.SpaceForOneImage)
	stall := g.Stall(g.Push(t, "slow"))
	g.Push(t, "other")
	slow := g.StartPull(t, "slow")
	stall.AwaitHalf(t)

	// The reservation of 100 MB shrinks by the 25 MB that have been written.
	smallerReservation := regexp.MustCompile(`reserved for other pulls 7\d(\.\d+)? MB`)
	require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "the reservation to shrink", func() error {
		refusal := g.Pull(t.Context(), "other")
		require.ErrorContains(t, refusal, gatetest.Refused)
		if !smallerReservation.MatchString(refusal.Error()) {
			return refusal
		}
		return nil
	}))
	output := node.Must(t, node.Run, "gpuguard", "status")
	t.Log(output)
	const wantProgress = `registry.test/slow:latest .* downloaded 2\d(\.\d+)? MB of 50(\.\d+)? MB, ` +
		`unpacked .* of about 50(\.\d+)? MB, (about \w+ left|nothing for)`
	assert.Regexp(t, wantProgress, output)

	slow.Cancel()
	require.Error(t, slow.Wait())
	require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "the reservation to be released", func() error {
		return g.Pull(t.Context(), "other")
	}))
	require.ErrorContains(t, g.Pull(t.Context(), "slow"), gatetest.Refused, "the other image has used the free space")
}

func TestLayerSharedByTwoPullsIsReservedOnce(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	g.LeaveSpaceForPulls(t, gatetest.SpaceForOneImage)
	layer := g.Push(t, "first")
	require.NoError(t, g.PushImage("twin", layer))
	stall := g.Stall(layer)
	first := g.StartPull(t, "first")
	stall.AwaitHalf(t)
	twin := g.StartPull(t, "twin")
	g.AwaitStatus(t, "both pulls to share one reservation of 75 MB", func(s api.Status) bool {
		return len(s.Pulls) == 2 && s.Filesystems[0].Bytes.Reserved < 80*mb
	})
	stall.Resume()
	require.NoError(t, first.Wait())
	require.NoError(t, twin.Wait())
	assert.Zero(t, g.Status(t).Filesystems[0].Bytes.Reserved)
}

func TestGateAdmitsOnlyAsManyConcurrentPullsAsFit(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	names := strings.Fields("a b c d e f g h")
	for _, name := range names {
		g.PushSized(t, name, 20*mb)
	}
	g.LeaveSpaceForPulls(t, 135*mb)
	g.RequireAboveThreshold(t)

	var pulls []*gatetest.BackgroundPull
	for _, name := range names {
		pulls = append(pulls, g.StartPull(t, name))
	}
	for _, pull := range pulls {
		if err := pull.Wait(); err != nil {
			require.ErrorContains(t, err, gatetest.Refused)
		}
	}

	// Bytes that are written between two of the gate's measurements count twice: as used and as still reserved. The
	// gate may therefore refuse the last pull that fits, so retry each pull as kubelet would.
	for _, name := range names {
		_ = g.Pull(t.Context(), name)
	}
	assert.Len(t, g.PresentImages(t, names...), 3)
}

func TestPullIsNotCancelledAfterALaterPullCompletes(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	stall := g.Stall(g.PushSized(t, "first", 100*mb))
	g.PushSized(t, "later", 80*mb)
	g.LeaveSpaceForPulls(t, 365*mb)
	first := g.StartPull(t, "first")
	stall.AwaitHalf(t)
	require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "the later pull to complete", func() error {
		return g.Pull(t.Context(), "later")
	}))
	stall.Resume()
	require.NoError(t, first.Wait())
}

func TestLayersAlreadyOnTheNodeNeedNoSpace(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	g.LeaveSpaceForPulls(t, gatetest.SpaceForOneImage)
	layer := g.Push(t, "first")
	require.NoError(t, g.PushImage("same-layers", layer))
	require.NoError(t, g.PushImage("other-parent", g.PushSized(t, "parent", 1000), layer))
	g.Push(t, "second")
	require.NoError(t, g.Pull(t.Context(), "first"))
	require.ErrorContains(t, g.Pull(t.Context(), "second"), gatetest.Refused)
	assert.InDelta(t, gatetest.ImageSize, g.Estimate(t, "other-parent").Need.Bytes, mb,
		"the blob is already on the node, but must be unpacked again on top of a different parent")

	// These pulls write no layers, so the gate admits them even if free space is already below the eviction threshold.
	node.Configure(t, "[reserve]\nfloor = '90%'")
	require.NoError(t, g.Pull(t.Context(), "first"))
	require.NoError(t, g.Pull(t.Context(), "same-layers"))
}

func TestModeChangeTakesEffectWithoutARestart(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	require.NoError(t, g.LeaveFree(0.9))
	logStart := len(g.Gate.Log())
	for _, mode := range []string{"audit", "off"} {
		g.Push(t, mode)
		node.Configure(t, "[reserve]\nfloor = '85%'")
		require.ErrorContains(t, g.Pull(t.Context(), mode), "(reserve.floor = 85%)")
		node.Configure(t, "[reserve]\nfloor = '85%'\nmode = '"+mode+"'")
		require.NoError(t, g.Pull(t.Context(), mode))
	}
	assert.Equal(t, 1, strings.Count(g.Gate.Log()[logStart:], "audit: would refuse"))
	assert.Equal(t, 1, strings.Count(g.Gate.Log()[logStart:], "audit: would cancel"))
}
