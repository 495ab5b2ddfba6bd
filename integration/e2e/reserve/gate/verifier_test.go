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

func newGateWithVerifier(t *testing.T) gatetest.Gate {
	t.Helper()
	g := newGate(t)
	g.UseVerifier(t)
	return g
}

func TestVerifierSharesTheLedgerWithTheGate(t *testing.T) {
	g := newGateWithVerifier(t)
	stall := g.Stall(g.Push(t, "by-ctr"))
	g.Push(t, "other")
	g.LeaveSpaceForPulls(t, gatetest.SpaceForOneImage)
	pull := gatetest.Background(t, func(ctx context.Context) error { return gatetest.CtrPull(ctx, "by-ctr") })
	stall.AwaitHalf(t)

	// The pull does not go through the gate, so it continues when the gate crashes. The new gate restores its reservation.
	killAndRestart(t, g.Gate)
	g.AwaitStatus(t, "the reservation to shrink", func(s api.Status) bool {
		return len(s.Pulls) == 1 && s.Pulls[0].Verifier && s.Filesystems[0].Bytes.Reserved < 80*mb
	})
	require.ErrorContains(t, g.Pull(t.Context(), "other"), "reserved for other pulls")
	err := gatetest.CtrPull(t.Context(), "other")
	require.ErrorContains(t, err, `gpuguard: image "registry.test/other:latest" `+gatetest.Refused)

	stall.Resume()
	require.NoError(t, pull.Wait())
	g.AwaitStatus(t, "the reservation to be released", func(s api.Status) bool { return len(s.Pulls) == 0 })
	require.NoError(t, gatetest.CtrPull(t.Context(), "by-ctr"), "an image that is already on the node needs no space")
}

func TestPullSeenByBothTheGateAndTheVerifierIsCountedOnce(t *testing.T) {
	g := newGateWithVerifier(t)
	stall := g.Stall(g.Push(t, "app"))
	g.LeaveSpaceForPulls(t, 110*mb)
	pull := g.StartPull(t, "app")
	stall.AwaitHalf(t)
	assert.Len(t, g.Status(t).Pulls, 1)
	stall.Resume()
	require.NoError(t, pull.Wait())
}

func TestVerifierRefusesPullsOfAKubeletThatBypassesTheGate(t *testing.T) {
	g := newGateWithVerifier(t)
	t.Cleanup(func() { require.NoError(t, g.StartKubelet(context.WithoutCancel(t.Context()), node.Guarded)) })
	require.NoError(t, g.StartKubelet(t.Context(), node.Stock))
	g.Push(t, "large")
	g.LeaveSpaceForPulls(t, 40*mb)
	g.RequirePodRefused(t, gatetest.Pod("large", "large", 0), gatetest.Refused)
}

func TestVerifierReservationExpiresWhenThePullIsAbandoned(t *testing.T) {
	g := newGateWithVerifier(t)
	node.Configure(t, "[reserve]\nstall_timeout = '6s'")
	stall := g.Stall(g.Push(t, "abandoned"))
	pull := gatetest.Background(t, func(ctx context.Context) error { return gatetest.CtrPull(ctx, "abandoned") })
	stall.AwaitHalf(t)
	require.Contains(t, node.Must(t, node.Run, "cat", "/run/gpuguard/ledger.json"), "abandoned")
	pull.Cancel()
	g.AwaitStatus(t, "the reservation to expire", func(s api.Status) bool { return s.Filesystems[0].Bytes.Reserved == 0 })
}

func TestVerifierAllowsPullsWhenTheGateDoesNotAnswer(t *testing.T) {
	g := newGateWithVerifier(t)
	node.Configure(t, "[reserve]\nfloor = '99%'")
	for _, name := range []string{"frozen", "down", "slow"} {
		g.PushSized(t, name, 10*mb)
	}

	// containerd rejects the pull if the verifier takes too long, so the verifier must stop waiting for a frozen gate.
	require.NoError(t, node.Freeze(t.Context(), g.Gate.PID()))
	err := gatetest.CtrPull(t.Context(), "frozen")
	g.Gate.Stop(syscall.SIGKILL)
	require.NoError(t, err)
	require.NoError(t, gatetest.CtrPull(t.Context(), "down"))

	// The registry never answers the gate's own requests. The gate must still answer the verifier in time.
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
	err = gatetest.CtrPull(t.Context(), "slow")
	require.ErrorContains(t, err, gatetest.Refused, "the gate refuses the pull even if the registry is slow")
}
