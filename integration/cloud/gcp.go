package cloud

import (
	"crypto/sha256"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"
)

// The keys that a test can set on the [GCP] server.
const (
	GCPPreempted   = "preempted"
	GCPMaintenance = "maintenance-event"
)

// GCP starts a simulated Compute Engine metadata server. It answers a long poll when the polled key changes.
func GCP(tb testing.TB) *Server {
	tb.Helper()
	s := &Server{}
	s.start(tb, map[string]string{GCPPreempted: "FALSE", GCPMaintenance: "NONE"}, s.serveGCP)
	return s
}

func (s *Server) serveGCP(w http.ResponseWriter, r *http.Request) {
	if r.Header.Get("Metadata-Flavor") != "Google" {
		w.WriteHeader(http.StatusForbidden)
		return
	}
	key := strings.TrimPrefix(r.URL.Path, "/computeMetadata/v1/instance/")
	query := r.URL.Query()
	timeout, _ := time.ParseDuration(query.Get("timeout_sec") + "s")
	timedOut := time.After(timeout)
	waitForChange := query.Get("wait_for_change") == "true"

	for {
		value, failStatus, changed := s.get(key)
		if failStatus != 0 {
			w.WriteHeader(failStatus)
			return
		}
		etag := fmt.Sprintf("%.8x", sha256.Sum256([]byte(value)))
		if !waitForChange || etag != query.Get("last_etag") {
			w.Header().Set("ETag", etag)
			_, _ = w.Write([]byte(value))
			return
		}
		select {
		case <-changed:
		case <-timedOut:
			waitForChange = false
		case <-r.Context().Done():
			return
		}
	}
}
