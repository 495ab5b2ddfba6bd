package reserve

import (
	"context"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"regexp"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuguard/gpuguard/integration/incident"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/integration/registry"
	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/storage/imagestore"
)

const (
	// With roomForOne of the disk free, one image of this size fits, and two do not.
	imageSize  = 50_000_000
	roomForOne = 0.31
	refused    = "does not fit on this node"
)

// gate pulls through the gate, as kubelet does.
type gate struct {
	*node.Node

	client cri.ImageServiceClient
}

func newGate(t *testing.T, freeShare float64) gate {
	t.Helper()
	n := suite.Node(t)
	n.RelieveLater(t)
	conn, err := imagestore.Dial(paths.GateSocket)
	require.NoError(t, err)
	t.Cleanup(func() {
		n.Registry.Intercept(nil)
		assert.NoError(t, conn.Close())
	})
	g := gate{n, cri.NewImageServiceClient(conn)}
	require.NoError(t, g.pull(t.Context(), "base"))
	require.NoError(t, n.LeaveFree(freeShare))
	return g
}

func (g gate) pull(ctx context.Context, name string) error {
	_, err := g.client.PullImage(ctx, &cri.PullImageRequest{Image: &cri.ImageSpec{Image: node.Image(name)}}, grpc.WaitForReady(true))
	return err
}

func (g gate) push(t *testing.T, name string) registry.Layer {
	t.Helper()
	layer, err := incident.PushRandomImage(g.Node, name, imageSize)
	require.NoError(t, err)
	return layer
}

// stall lets containerd have half of a layer, and then nothing until it gives
// up. The estimate's reads pass. The result is closed at the half.
func (g gate) stall(layer registry.Layer) <-chan struct{} {
	reached := make(chan struct{})
	reach := sync.OnceFunc(func() { close(reached) })
	g.Registry.Intercept(func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if !strings.HasSuffix(r.URL.Path, layer.Digest.String()) || !strings.HasPrefix(r.UserAgent(), "containerd/") {
				next.ServeHTTP(w, r)
				return
			}
			whole := httptest.NewRecorder()
			next.ServeHTTP(whole, r)
			maps.Copy(w.Header(), whole.Header())
			w.WriteHeader(whole.Code)
			_, _ = io.CopyN(w, whole.Body, layer.Size/2)
			reach()
			<-r.Context().Done()
		})
	})
	return reached
}

func TestPullsInFlightShareOneBudget(t *testing.T) {
	g := newGate(t, roomForOne)
	slow := g.push(t, "slow")
	g.push(t, "other")
	reached := g.stall(slow)

	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	ended := make(chan error, 1)
	go func() { ended <- g.pull(ctx, "slow") }()
	select {
	case <-reached:
	case err := <-ended:
		require.Fail(t, "the pull ended early", "%v", err)
	}
	// The 100 MB that were reserved shrink by the 25 MB that have landed.
	shrunk := regexp.MustCompile(`reserved for other pulls 7\d(\.\d+)? MB`)
	require.NoError(t, node.Eventually(t.Context(), node.Patience, "the reservation to shrink", func() error {
		refusal := g.pull(t.Context(), "other")
		require.ErrorContains(t, refusal, refused)
		if !shrunk.MatchString(refusal.Error()) {
			return refusal
		}
		return nil
	}))

	cancel()
	require.Error(t, <-ended)
	require.NoError(t, node.Eventually(t.Context(), node.Patience, "the reservation to be released", func() error { return g.pull(t.Context(), "other") }))
	require.ErrorContains(t, g.pull(t.Context(), "slow"), refused, "now that the other image has landed")
}

func TestLayersOnTheNodeCostNothing(t *testing.T) {
	g := newGate(t, roomForOne)
	layer := g.push(t, "first")
	require.NoError(t, g.PushImage("same-layers", layer))
	g.push(t, "second")
	require.NoError(t, g.pull(t.Context(), "first"))
	require.ErrorContains(t, g.pull(t.Context(), "second"), refused)

	// Not even a disk that is under the floor already refuses these.
	node.Configure(t, "[reserve]\nfloor = '90%'")
	require.NoError(t, g.pull(t.Context(), "first"))
	require.NoError(t, g.pull(t.Context(), "same-layers"))
}

func TestThePullsOwnCredentialsAreUsed(t *testing.T) {
	g := newGate(t, 0.2)
	g.push(t, "private")
	g.Registry.Intercept(func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if user, password, _ := r.BasicAuth(); user != "robot" || password != "open-sesame" {
				w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
				w.WriteHeader(http.StatusUnauthorized)
				return
			}
			next.ServeHTTP(w, r)
		})
	})
	request := &cri.PullImageRequest{Image: &cri.ImageSpec{Image: node.Image("private")}}
	_, err := g.client.PullImage(t.Context(), request)
	require.ErrorContains(t, err, "authorization failed", "containerd's own error, since the gate could not judge")

	request.Auth = &cri.AuthConfig{Username: "robot", Password: "open-sesame"}
	_, err = g.client.PullImage(t.Context(), request)
	require.ErrorContains(t, err, "needed 100")
	assert.NotContains(t, g.Gate.Log(), "open-sesame")
}

func TestModesChangeWithoutARestart(t *testing.T) {
	g := newGate(t, 0.9)
	for _, mode := range []string{"audit", "off"} {
		g.push(t, mode)
		node.Configure(t, "[reserve]\nfloor = '85%'")
		require.ErrorContains(t, g.pull(t.Context(), mode), "(reserve.floor = 85%)")
		node.Configure(t, "[reserve]\nfloor = '85%'\nmode = '"+mode+"'")
		require.NoError(t, g.pull(t.Context(), mode))
	}
	assert.Equal(t, 1, strings.Count(g.Gate.Log(), "audit: would refuse"))
}

func TestABadSettingsFileStopsNoPull(t *testing.T) {
	g := newGate(t, 0.9)
	g.push(t, "large")
	_, err := incident.PushRandomImage(g.Node, "tiny", 1000)
	require.NoError(t, err)
	node.Configure(t, "[reserve]\nfloor = '85%'\n")
	require.ErrorContains(t, g.pull(t.Context(), "large"), refused)

	// Nor does it keep the gate from starting.
	node.Configure(t, "[reserve]\nfloor = 'plenty'\n")
	g.Gate.Stop(syscall.SIGKILL)
	require.NoError(t, g.Gate.Start(t.Context()))
	require.NoError(t, g.pull(t.Context(), "tiny"))
	require.ErrorContains(t, g.pull(t.Context(), "large"), "(reserve.floor = 85%)", "the last good settings are in force")
	assert.Equal(t, 1, strings.Count(g.Gate.Log(), `config.toml: line 2: \"plenty\" is not a size`))
}

func TestTheGateOutlivesContainerd(t *testing.T) {
	g := newGate(t, 0.2)
	g.push(t, "large")
	g.Containerd.Stop(syscall.SIGKILL)
	_, err := g.client.ImageFsInfo(t.Context(), &cri.ImageFsInfoRequest{})
	require.Error(t, err)

	require.NoError(t, g.Containerd.Start(t.Context()))
	require.NoError(t, node.Eventually(t.Context(), node.Patience, "the gate to reconnect", func() error { return g.pull(t.Context(), "base") }))
	require.ErrorContains(t, g.pull(t.Context(), "large"), refused)
}
