package admission

import (
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/hooks/notice"
	"github.com/gpuguard/gpuguard/integration/gatetest"
	"github.com/gpuguard/gpuguard/internal/paths"
)

// At 10 MB/s, the pull would reach the threshold in less than 30 s if it went on.
func TestAPullThatFitsRaisesNoDiskWarning(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	g.PushSized(t, "steady", 80*mb)
	g.LeaveSpaceForPulls(t, 200*mb)
	g.Registry.Intercept(func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if !strings.HasPrefix(r.UserAgent(), "containerd/") {
				next.ServeHTTP(w, r)
				return
			}
			response := httptest.NewRecorder()
			next.ServeHTTP(response, r)
			maps.Copy(w.Header(), response.Header())
			w.WriteHeader(response.Code)
			for {
				if _, err := io.CopyN(w, response.Body, mb); err != nil {
					return
				}
				time.Sleep(100 * time.Millisecond)
			}
		})
	})
	g.ForgetDiskWarning(t)

	require.NoError(t, g.Pull(t.Context(), "steady"))
	warning, raised := notice.Store(paths.Notices).Get(notice.SourceDisk)
	assert.False(t, raised, warning.Reason)
}
