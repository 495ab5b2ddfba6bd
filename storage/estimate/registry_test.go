package estimate

import (
	"context"
	"encoding/pem"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuguard/gpuguard/integration/registry"
)

const weightsSize = 4 * megabyte

func publishWeights(t *testing.T) (*registry.Registry, Source) {
	t.Helper()
	return publish(t, newLayer(t, ocispec.MediaTypeImageLayerGzip, registry.RandomFile("weights", weightsSize)))
}

// interceptRangeRequests passes each of the estimator's range requests to handle.
// If handle returns false, the registry serves the request.
func interceptRangeRequests(server *registry.Registry, handle func(http.ResponseWriter, *http.Request) bool) {
	server.Intercept(func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if !strings.HasPrefix(r.UserAgent(), "gpuguard/") || !handle(w, r) {
				next.ServeHTTP(w, r)
			}
		})
	})
}

// planOneLayer estimates an image that has one layer, and returns that layer.
func planOneLayer(ctx context.Context, t *testing.T, source Source) Layer {
	t.Helper()
	plan, err := New().Plan(ctx, source, fakeStore{})
	require.NoError(t, err)
	require.Len(t, plan.Layers, 1)
	return plan.Layers[0]
}

func TestPlanUsesTheHeadIfTheRegistryIgnoresRange(t *testing.T) {
	server, source := publishWeights(t)
	interceptRangeRequests(server, func(_ http.ResponseWriter, r *http.Request) bool {
		r.Header.Del("Range")
		return false
	})
	layer := planOneLayer(t.Context(), t, source)
	assert.InEpsilon(t, weightsSize, layer.Snapshot.Bytes, 0.05)
	assert.True(t, layer.Assumed)
}

func TestPlanRejectsAResponseWithADifferentRange(t *testing.T) {
	server, source := publishWeights(t)
	interceptRangeRequests(server, func(_ http.ResponseWriter, r *http.Request) bool {
		_, end, _ := strings.Cut(r.Header.Get("Range"), "-")
		r.Header.Set("Range", "bytes=0-"+end)
		return false
	})
	assert.True(t, planOneLayer(t.Context(), t, source).Assumed)
}

func TestPlanRetriesOnlyAfterAShortRetryAfter(t *testing.T) {
	for retryAfter, wantAssumed := range map[string]bool{"0": false, "3600": true, "": true} {
		server, source := publishWeights(t)
		var requests atomic.Int32
		interceptRangeRequests(server, func(w http.ResponseWriter, _ *http.Request) bool {
			if requests.Add(1) > 1 {
				return false
			}
			w.Header().Set("Retry-After", retryAfter)
			w.WriteHeader(http.StatusTooManyRequests)
			return true
		})
		layer := planOneLayer(t.Context(), t, source)
		assert.Equal(t, wantAssumed, layer.Assumed, "Retry-After: %s", retryAfter)
		assert.InEpsilon(t, weightsSize, layer.Least.Bytes, 0.05)
		if wantAssumed {
			assert.EqualValues(t, 1, requests.Load(), "no more requests are sent to a registry that is rate limiting")
		}
	}
}

func TestPlanAssumesASizeIfRangeRequestsHang(t *testing.T) {
	server, source := publishWeights(t)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	interceptRangeRequests(server, func(_ http.ResponseWriter, r *http.Request) bool {
		time.AfterFunc(10*time.Millisecond, cancel)
		<-r.Context().Done()
		return true
	})
	layer := planOneLayer(ctx, t, source)
	assert.True(t, layer.Assumed)
	assert.Greater(t, layer.Snapshot.Bytes, int64(softwareRatio*weightsSize))
}

func TestPlanFetchesABearerTokenOnce(t *testing.T) {
	server, source := publishWeights(t)
	var tokens atomic.Int32
	server.Intercept(func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			switch {
			case r.URL.Path == "/token" && r.FormValue("password") == "secret":
				tokens.Add(1)
				fmt.Fprint(w, `{"access_token":"pass"}`)
			case r.Header.Get("Authorization") == "Bearer pass":
				next.ServeHTTP(w, r)
			default:
				w.Header().Set("WWW-Authenticate", `Bearer realm="http://`+server.Host()+`/token",service="test"`)
				w.WriteHeader(http.StatusUnauthorized)
			}
		})
	})
	source.Auth = &cri.AuthConfig{Username: "robot", Password: "not-this-one"}
	_, err := New().Plan(t.Context(), source, fakeStore{})
	require.ErrorContains(t, err, "401")
	assert.NotContains(t, err.Error(), "not-this-one")

	source.Auth.Password = "secret"
	assert.Equal(t, Trailer, planOneLayer(t.Context(), t, source).Basis)
	assert.EqualValues(t, 1, tokens.Load())
}

func TestPlanRedactsSignedURLsInErrors(t *testing.T) {
	server, source := publishWeights(t)
	server.Intercept(func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			switch {
			case r.URL.Path == "/cdn":
				w.WriteHeader(http.StatusForbidden)
			case strings.Contains(r.URL.Path, "/blobs/"):
				http.Redirect(w, r, "/cdn?Signature=SECRET", http.StatusTemporaryRedirect)
			default:
				next.ServeHTTP(w, r)
			}
		})
	})
	_, err := New().Plan(t.Context(), source, fakeStore{})
	require.ErrorContains(t, err, "/cdn")
	assert.NotContains(t, err.Error(), "SECRET")
}

// writeHostFile writes a file to the host directory that [publish] created.
func writeHostFile(t *testing.T, source Source, name, text string) {
	t.Helper()
	require.NoError(t, os.WriteFile(filepath.Join(source.HostDirs[1], "localhost:1", name), []byte(text), 0o600))
}

func TestPlanUsesAMirrorWithAPrivateCA(t *testing.T) {
	server, source := publishWeights(t)
	mirror := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		assert.Equal(t, "localhost:1", r.FormValue("ns"))
		assert.Equal(t, "gpu", r.Header.Get("X-Pool"))
		server.ServeHTTP(w, r)
	}))
	defer mirror.Close()
	origin := httptest.NewServer(http.NotFoundHandler())
	defer origin.Close()

	certificate := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: mirror.Certificate().Raw})
	hostsConfig := fmt.Sprintf("server = %q\n[host.%q]\nca = 'ca.pem'\nheader = {X-Pool = 'gpu'}\n", origin.URL, mirror.URL)
	writeHostFile(t, source, "ca.pem", string(certificate))
	writeHostFile(t, source, "hosts.toml", hostsConfig)
	assert.Equal(t, Trailer, planOneLayer(t.Context(), t, source).Basis)
}

func TestPlanUsesTheProxy(t *testing.T) {
	server, source := publishWeights(t)
	origin := httptest.NewServer(http.NotFoundHandler())
	defer origin.Close()
	writeHostFile(t, source, "hosts.toml", fmt.Sprintf("server = %q", origin.URL))
	source.Proxy = func(*url.URL) (*url.URL, error) { return url.Parse("http://" + server.Host()) }
	assert.Equal(t, Trailer, planOneLayer(t.Context(), t, source).Basis)
}
