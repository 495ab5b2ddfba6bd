package gate

import (
	"context"
	"net/http"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/integration/gatetest"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/storage/api"
)

func withVerifier(t *testing.T) gatetest.Gate {
	t.Helper()
	g := newGate(t)
	g.UseVerifier(t)
	return g
}

func TestTheVerifierSharesTheLedger(t *testing.T) {
	g := withVerifier(t)
	stall := g.Stall(g.Push(t, "by-ctr"))
	g.Push(t, "other")
	g.LeaveSpaceForPulls(t, gatetest.RoomForOne)
	pull := gatetest.Background(t, func(ctx context.Context) error { return gatetest.CtrPull(ctx, "by-ctr") })
	stall.AwaitHalf(t)

	// The pull outlives the gate, and so does its reservation.
	crash(t, g.Gate)
	g.AwaitStatus(t, "the reservation to shrink", func(s api.Status) bool {
		return len(s.Pulls) == 1 && s.Pulls[0].Verifier && s.Filesystems[0].Bytes.Reserved < 80*mb
	})
	require.ErrorContains(t, g.Pull(t.Context(), "other"), "reserved for other pulls")
	require.ErrorContains(t, gatetest.CtrPull(t.Context(), "other"), `gpuguard: image "registry.test/other:latest" `+gatetest.Refused)

	stall.Resume()
	require.NoError(t, pull.Wait())
	g.AwaitStatus(t, "the reservation to end", func(s api.Status) bool { return len(s.Pulls) == 0 })
	require.NoError(t, gatetest.CtrPull(t.Context(), "by-ctr"), "an image that is there costs nothing")
}

func TestAPullThroughBothDoorsCountsOnce(t *testing.T) {
	g := withVerifier(t)
	stall := g.Stall(g.Push(t, "app"))
	g.LeaveSpaceForPulls(t, 110*mb)
	pull := g.Begin(t, "app")
	stall.AwaitHalf(t)
	assert.Len(t, g.Status(t).Pulls, 1)
	stall.Resume()
	require.NoError(t, pull.Wait())
}

func TestTheVerifierAloneProtectsAKubeletThatBypassesTheGate(t *testing.T) {
	g := withVerifier(t)
	t.Cleanup(func() { require.NoError(t, g.StartKubelet(context.WithoutCancel(t.Context()), node.Guarded)) })
	require.NoError(t, g.StartKubelet(t.Context(), node.Stock))
	g.Push(t, "large")
	g.LeaveSpaceForPulls(t, 40*mb)
	g.RefusePod(t, gatetest.Pod("large", "large", 0), gatetest.Refused)
}

func TestTheReservationOfAnAbandonedPullExpires(t *testing.T) {
	g := withVerifier(t)
	node.Configure(t, "[reserve]\nstall_timeout = '6s'")
	stall := g.Stall(g.Push(t, "abandoned"))
	pull := gatetest.Background(t, func(ctx context.Context) error { return gatetest.CtrPull(ctx, "abandoned") })
	stall.AwaitHalf(t)
	require.Contains(t, node.Must(t, node.Run, "cat", "/run/gpuguard/ledger.json"), "abandoned")
	pull.Cancel()
	g.AwaitStatus(t, "the reservation to expire", func(s api.Status) bool { return s.Filesystems[0].Bytes.Reserved == 0 })
}

func TestTheVerifierAllowsWhatItCannotJudge(t *testing.T) {
	g := withVerifier(t)
	node.Configure(t, "[reserve]\nfloor = '99%'")
	for _, name := range []string{"frozen", "down", "slow"} {
		g.PushSized(t, name, mb)
	}
	// containerd blocks the pull if the verifier takes too long.
	require.NoError(t, node.Freeze(t.Context(), g.Gate.PID()))
	err := gatetest.CtrPull(t.Context(), "frozen")
	g.Gate.Stop(syscall.SIGKILL)
	require.NoError(t, err)
	require.NoError(t, gatetest.CtrPull(t.Context(), "down"))

	require.NoError(t, g.Gate.Start(t.Context()))
	g.Registry.Intercept(func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if strings.HasPrefix(r.UserAgent(), "gpuguard/") {
				<-r.Context().Done()
				return
			}
			next.ServeHTTP(w, r)
		})
	})
	require.ErrorContains(t, gatetest.CtrPull(t.Context(), "slow"), gatetest.Refused, "a slow registry still leaves time for a verdict")
}
