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

// Stall is a download that stops half way.
type Stall struct {
	// Resume lets this download and all later ones of the layer go on.
	Resume func()

	reached, dropped chan struct{}
}

// Stall lets containerd have half of a layer. The estimate's reads pass.
func (g Gate) Stall(layer registry.Layer) *Stall {
	resumed := make(chan struct{})
	s := &Stall{Resume: sync.OnceFunc(func() { close(resumed) }), reached: make(chan struct{}), dropped: make(chan struct{})}
	reach, drop := sync.OnceFunc(func() { close(s.reached) }), sync.OnceFunc(func() { close(s.dropped) })
	g.Registry.Intercept(func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if !strings.HasSuffix(r.URL.Path, layer.Digest.String()) || !strings.HasPrefix(r.UserAgent(), "containerd/") {
				next.ServeHTTP(w, r)
				return
			}
			// containerd resumes with an open range, which the registry behind does not serve.
			r.Header.Del("Range")
			whole := httptest.NewRecorder()
			next.ServeHTTP(whole, r)
			maps.Copy(w.Header(), whole.Header())
			w.WriteHeader(whole.Code)
			_, _ = io.CopyN(w, whole.Body, layer.Size/2)
			reach()
			select {
			case <-r.Context().Done():
				drop()
			case <-resumed:
				_, _ = io.Copy(w, whole.Body)
			}
		})
	})
	return s
}

// AwaitHalf waits until the half has been sent.
func (s *Stall) AwaitHalf(t *testing.T) {
	t.Helper()
	await(t, s.reached, "containerd to download half of the layer")
}

// AwaitDrop waits until containerd has given the download up.
func (s *Stall) AwaitDrop(t *testing.T) {
	t.Helper()
	await(t, s.dropped, "containerd to drop the download")
}

func await(t *testing.T, event <-chan struct{}, what string) {
	t.Helper()
	select {
	case <-event:
	case <-time.After(node.Timeout()):
		require.Fail(t, "gave up waiting for "+what)
	}
}
