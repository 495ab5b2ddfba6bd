// Package cloud simulates the metadata services of three clouds, on loopback.
// Each turns down what its provider's documentation says that it turns down.
package cloud

import (
	"net/http"
	"net/http/httptest"
	"slices"
	"sync"
	"testing"
)

// Server is what the three have in common.
type Server struct {
	// URL is the value for notices.endpoint.
	URL string

	mu     sync.Mutex
	values map[string]string
	// changed is closed, and replaced, whenever a value or the fault is set.
	changed    chan struct{}
	failStatus int
	requests   []string
}

func (s *Server) start(tb testing.TB, values map[string]string, serve http.HandlerFunc) {
	tb.Helper()
	s.values, s.changed = values, make(chan struct{})
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		s.mu.Lock()
		s.requests = append(s.requests, r.Method+" "+r.URL.Path)
		fault := s.failStatus
		s.mu.Unlock()
		if fault != 0 {
			w.WriteHeader(fault)
			return
		}
		serve(w, r)
	}))
	tb.Cleanup(func() {
		// This ends the long polls, which Close would wait for.
		s.Fail(http.StatusServiceUnavailable)
		server.Close()
	})
	s.URL = server.URL
}

func (s *Server) update(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change()
	close(s.changed)
	s.changed = make(chan struct{})
}

// Set gives a key a value. An empty one removes the key.
func (s *Server) Set(key, value string) { s.update(func() { s.values[key] = value }) }

// Fail answers every request with a status, until it is called with 0.
func (s *Server) Fail(status int) { s.update(func() { s.failStatus = status }) }

// Requests returns the method and the path of each so far.
func (s *Server) Requests() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.requests)
}

func (s *Server) get(key string) (value string, fault int, changed <-chan struct{}) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.values[key], s.failStatus, s.changed
}

func (s *Server) write(w http.ResponseWriter, key string) {
	value, _, _ := s.get(key)
	if value == "" {
		w.WriteHeader(http.StatusNotFound)
	}
	_, _ = w.Write([]byte(value))
}
