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

func TestPullsInFlightShareOneBudget(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	g.LeaveSpaceForPulls(t, gatetest.RoomForOne)
	stall := g.Stall(g.Push(t, "slow"))
	g.Push(t, "other")
	slow := g.Begin(t, "slow")
	stall.AwaitHalf(t)

	// The 100 MB that were reserved shrink by the 25 MB that have landed.
	shrunk := regexp.MustCompile(`reserved for other pulls 7\d(\.\d+)? MB`)
	require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "the reservation to shrink", func() error {
		refusal := g.Pull(t.Context(), "other")
		require.ErrorContains(t, refusal, gatetest.Refused)
		if !shrunk.MatchString(refusal.Error()) {
			return refusal
		}
		return nil
	}))
	text := node.Must(t, node.Run, "gpuguard", "status")
	t.Log(text)
	assert.Regexp(t, `registry.test/slow:latest .* downloaded 2\d(\.\d+)? MB of 50(\.\d+)? MB, unpacked .* of about 50(\.\d+)? MB, (about \w+ left|nothing for)`, text)

	slow.Cancel()
	require.Error(t, slow.Wait())
	require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "the reservation to be released", func() error { return g.Pull(t.Context(), "other") }))
	require.ErrorContains(t, g.Pull(t.Context(), "slow"), gatetest.Refused, "now that the other image has landed")
}

func TestASharedLayerCountsOnce(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	g.LeaveSpaceForPulls(t, gatetest.RoomForOne)
	layer := g.Push(t, "first")
	require.NoError(t, g.PushImage("twin", layer))
	stall := g.Stall(layer)
	first := g.Begin(t, "first")
	stall.AwaitHalf(t)
	twin := g.Begin(t, "twin")
	g.AwaitStatus(t, "both pulls to share 75 MB", func(s api.Status) bool { return len(s.Pulls) == 2 && s.Filesystems[0].Bytes.Reserved < 80*mb })
	stall.Resume()
	require.NoError(t, first.Wait())
	require.NoError(t, twin.Wait())
	assert.Zero(t, g.Status(t).Filesystems[0].Bytes.Reserved)
}

func TestOfManyPullsAtOnceThoseThatFitLand(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	names := strings.Fields("a b c d e f g h")
	for _, name := range names {
		g.PushSized(t, name, 20*mb)
	}
	g.LeaveSpaceForPulls(t, 135*mb)
	g.RequireAboveThreshold(t)
	var pulls []*gatetest.Pulling
	for _, name := range names {
		pulls = append(pulls, g.Begin(t, name))
	}
	for _, pull := range pulls {
		if err := pull.Wait(); err != nil {
			require.ErrorContains(t, err, gatetest.Refused)
		}
	}
	// While bytes land between two measurements they count twice, so the last to fit may need kubelet's retry.
	for _, name := range names {
		_ = g.Pull(t.Context(), name)
	}
	assert.Len(t, g.Has(t, names...), 3)
}

func TestAPullIsNotCancelledForALaterOneThatHasLanded(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	stall := g.Stall(g.PushSized(t, "first", 100*mb))
	g.PushSized(t, "later", 80*mb)
	g.LeaveSpaceForPulls(t, 365*mb)
	first := g.Begin(t, "first")
	stall.AwaitHalf(t)
	require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "the later pull", func() error { return g.Pull(t.Context(), "later") }))
	stall.Resume()
	require.NoError(t, first.Wait())
}

func TestLayersOnTheNodeCostNothing(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	g.LeaveSpaceForPulls(t, gatetest.RoomForOne)
	layer := g.Push(t, "first")
	require.NoError(t, g.PushImage("same-layers", layer))
	require.NoError(t, g.PushImage("other-parent", g.PushSized(t, "parent", 1000), layer))
	g.Push(t, "second")
	require.NoError(t, g.Pull(t.Context(), "first"))
	require.ErrorContains(t, g.Pull(t.Context(), "second"), gatetest.Refused)
	assert.InDelta(t, gatetest.ImageSize, g.Estimate(t, "other-parent").Need.Bytes, mb, "the blob is there, and is unpacked again")

	// Not even a disk that is under the floor already refuses these.
	node.Configure(t, "[reserve]\nfloor = '90%'")
	require.NoError(t, g.Pull(t.Context(), "first"))
	require.NoError(t, g.Pull(t.Context(), "same-layers"))
}

func TestModesChangeWithoutARestart(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	require.NoError(t, g.LeaveFree(0.9))
	before := len(g.Gate.Log())
	for _, mode := range []string{"audit", "off"} {
		g.Push(t, mode)
		node.Configure(t, "[reserve]\nfloor = '85%'")
		require.ErrorContains(t, g.Pull(t.Context(), mode), "(reserve.floor = 85%)")
		node.Configure(t, "[reserve]\nfloor = '85%'\nmode = '"+mode+"'")
		require.NoError(t, g.Pull(t.Context(), mode))
	}
	assert.Equal(t, 1, strings.Count(g.Gate.Log()[before:], "audit: would refuse"))
	assert.Equal(t, 1, strings.Count(g.Gate.Log()[before:], "audit: would cancel"))
}
