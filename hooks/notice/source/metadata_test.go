package source

import (
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestMetadataClientRejectsRedirectsAndLargeResponses(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/moved" {
			http.Redirect(w, r, "/large", http.StatusFound)
			return
		}
		_, _ = w.Write(make([]byte, maxResponseSize+1))
	}))
	defer server.Close()
	for path, want := range map[string]string{"/moved": "status 302", "/large": "too large"} {
		_, err := newMetadataClient(server.URL).do(t.Context(), request{
			method:      http.MethodGet,
			path:        path,
			headerName:  "Metadata",
			headerValue: "true",
			timeout:     testTimeout,
		})
		assert.ErrorContains(t, err, want)
	}
}
