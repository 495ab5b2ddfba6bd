package gatetest

import (
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/integration/registry"
)

// Stall controls a layer download that the registry pauses halfway.
type Stall struct {
	// Resume lets the paused download continue. Later downloads of the layer are not paused.
	Resume func()

	// halfSent is closed when the registry has sent the first half of the layer.
	halfSent chan struct{}
	// dropped is closed when containerd cancels a paused download.
	dropped chan struct{}
}

// Stall makes the registry pause after it has sent half of the layer to containerd. The requests that the gate makes
// to estimate the layer's size are not paused.
func (g Gate) Stall(layer registry.Layer) *Stall {
	resumed := make(chan struct{})
	s := &Stall{
		Resume:   sync.OnceFunc(func() { close(resumed) }),
		halfSent: make(chan struct{}),
		dropped:  make(chan struct{}),
	}
	markHalfSent := sync.OnceFunc(func() { close(s.halfSent) })
	markDropped := sync.OnceFunc(func() { close(s.dropped) })

	g.Registry.Intercept(func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			forLayer := strings.HasSuffix(r.URL.Path, layer.Digest.String())
			fromContainerd := strings.HasPrefix(r.UserAgent(), "containerd/")
			if !forLayer || !fromContainerd {
				next.ServeHTTP(w, r)
				return
			}

			// containerd resumes a download with an open-ended Range header, which the test registry does not support.
			r.Header.Del("Range")
			fullResponse := httptest.NewRecorder()
			next.ServeHTTP(fullResponse, r)
			maps.Copy(w.Header(), fullResponse.Header())
			w.WriteHeader(fullResponse.Code)
			_, _ = io.CopyN(w, fullResponse.Body, layer.Size/2)
			markHalfSent()

			select {
			case <-r.Context().Done():
				markDropped()
			case <-resumed:
				_, _ = io.Copy(w, fullResponse.Body)
			}
		})
	})
	return s
}

// AwaitHalf waits until the registry has sent the first half of the layer.
func (s *Stall) AwaitHalf(t *testing.T) {
	t.Helper()
	await(t, s.halfSent, "containerd to download half of the layer")
}

// AwaitDrop waits until containerd has cancelled the paused download.
func (s *Stall) AwaitDrop(t *testing.T) {
	t.Helper()
	await(t, s.dropped, "containerd to cancel the download")
}

func await(t *testing.T, event <-chan struct{}, what string) {
	t.Helper()
	select {
	case <-event:
	case <-time.After(node.Timeout()):
		require.Fail(t, "gave up waiting for "+what)
	}
}
