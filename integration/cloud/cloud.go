// Package cloud simulates the metadata services of AWS, Azure and Google Cloud on a loopback address.
// Each service rejects the requests that its provider's documentation describes as invalid.
package cloud

import (
	"net/http"
	"net/http/httptest"
	"slices"
	"sync"
	"testing"
)

// Server is a simulated metadata service, started by [AWS], [Azure] or [GCP]. It runs until the test ends.
type Server struct {
	// URL is the value for the setting notices.endpoint.
	URL string

	// mu guards the fields below. No other lock is taken and no I/O is done while it is held.
	mu     sync.Mutex
	values map[string]string
	// failStatus, unless it is 0, is the HTTP status with which every request fails.
	failStatus int
	// changed is closed and replaced whenever a value or failStatus is set.
	changed  chan struct{}
	requests []string
}

// start starts the HTTP server. It records every request, and passes it to serve unless [Server.Fail] is in effect.
func (s *Server) start(tb testing.TB, values map[string]string, serve http.HandlerFunc) {
	tb.Helper()
	s.values = values
	s.changed = make(chan struct{})
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		s.mu.Lock()
		s.requests = append(s.requests, r.Method+" "+r.URL.Path)
		failStatus := s.failStatus
		s.mu.Unlock()
		if failStatus != 0 {
			w.WriteHeader(failStatus)
			return
		}
		serve(w, r)
	}))
	tb.Cleanup(func() {
		// End the long polls first, because Close waits for them.
		s.Fail(http.StatusServiceUnavailable)
		server.Close()
	})
	s.URL = server.URL
}

// Set sets the value of a key. An empty value removes the key.
func (s *Server) Set(key, value string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.values[key] = value
	s.wakePollsLocked()
}

// Fail makes every request fail with the HTTP status, until Fail is called with 0.
func (s *Server) Fail(status int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.failStatus = status
	s.wakePollsLocked()
}

// wakePollsLocked wakes the long polls that wait for a change.
func (s *Server) wakePollsLocked() {
	close(s.changed)
	s.changed = make(chan struct{})
}

// Requests returns the method and path of every request so far.
func (s *Server) Requests() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.requests)
}

func (s *Server) get(key string) (value string, failStatus int, changed <-chan struct{}) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.values[key], s.failStatus, s.changed
}

// write responds with the value of a key, or with 404 if the key has no value.
func (s *Server) write(w http.ResponseWriter, key string) {
	value, _, _ := s.get(key)
	if value == "" {
		w.WriteHeader(http.StatusNotFound)
	}
	_, _ = w.Write([]byte(value))
}
