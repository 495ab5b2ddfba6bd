package cloud

import (
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"
)

const (
	// AzureEvents is the key of the scheduled events.
	AzureEvents = "scheduledevents"
	// AzureMachine is the machine's name in its scale set.
	AzureMachine = "gpus_25"
)

// Azure starts a simulated Azure Instance Metadata Service.
func Azure(tb testing.TB) *Server {
	tb.Helper()
	s := &Server{}
	s.start(tb, map[string]string{"instance/compute/name": AzureMachine, AzureEvents: AzureDocument()}, s.serveAzure)
	return s
}

func (s *Server) serveAzure(w http.ResponseWriter, r *http.Request) {
	key := strings.TrimPrefix(r.URL.Path, "/metadata/")
	query := r.URL.Query()
	// The scheduled events are a JSON document. Every other key is a single value, which must be requested as text.
	validFormat := key == AzureEvents || query.Get("format") == "text"
	if r.Header.Get("Metadata") != "true" || !query.Has("api-version") || !validFormat {
		w.WriteHeader(http.StatusBadRequest)
		return
	}
	if r.Method == http.MethodPost {
		s.approveAzureEvents(w, r)
		return
	}
	s.write(w, key)
}

func (s *Server) approveAzureEvents(w http.ResponseWriter, r *http.Request) {
	var approval struct{ StartRequests []struct{ EventID string } }
	if err := json.NewDecoder(r.Body).Decode(&approval); err != nil {
		w.WriteHeader(http.StatusBadRequest)
		return
	}
	for _, request := range approval.StartRequests {
		s.Set("approved/"+request.EventID, "true")
	}
}

// AzureApproved reports whether the event with the given ID has been approved.
func (s *Server) AzureApproved(id string) bool {
	value, _, _ := s.get("approved/" + id)
	return value != ""
}

// AzureDocument returns a value for [AzureEvents] that lists the events.
func AzureDocument(events ...string) string {
	return `{"DocumentIncarnation": 1, "Events": [` + strings.Join(events, ", ") + `]}`
}

// AzureEvent returns an event for [AzureDocument]. If at is zero, the event has already started.
func AzureEvent(eventType, machine string, at time.Time) string {
	status := "Scheduled"
	notBefore := at.UTC().Format(http.TimeFormat)
	if at.IsZero() {
		status = "Started"
		notBefore = ""
	}
	const format = `{"EventId": "id-%[1]s", "EventType": %[1]q, "ResourceType": "VirtualMachine", "Resources": [%q],
		"EventStatus": %q, "NotBefore": %q, "Description": "", "EventSource": "Platform", "DurationInSeconds": -1}`
	return fmt.Sprintf(format, eventType, machine, status, notBefore)
}
